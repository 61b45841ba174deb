// A torch device in host memory. The CPU's kernels do its arithmetic, and it is as strict as real accelerators are:
//
// - It refuses operands on mixed devices.
// - It counts the calls in which the host would wait for a GPU.
// - It counts its bytes, and can run out of them.
// - Work runs at once, but reading what another stream wrote is an error unless an event or a wait lies in between.
// - While it imitates Apple's MPS, it belongs to one thread, and has no float64 and no QR.
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_native_batch_norm_legit.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <mutex>

namespace {

using namespace at;
using c10::StreamId;
using std::optional;

const Device kSecond(kPrivateUse1, 0);

std::mutex mutex;  // for all that follows, unless it is atomic or belongs to a thread
std::atomic<long> waits{0};
std::atomic<bool> imitates_mps{false};
thread_local bool owns_device = false;
thread_local StreamId current_stream = 0;
thread_local bool is_in_kernel = false;  // whose copies to the CPU and back are this device's own affair

// Streams

// A vector clock: how many of each stream's writes lie before some moment.
struct Moment {
  std::map<StreamId, long> writes;

  void follow(const Moment& other) {
    for (auto [stream, count] : other.writes) writes[stream] = std::max(writes[stream], count);
  }
};

auto& streams = *new std::map<StreamId, Moment>;  // never freed, since daemon threads outlive static objects
auto& finished = *new Moment;                     // what the host has waited for

void wait_for(StreamId stream) {
  std::lock_guard lock(mutex);
  ++waits;
  finished.follow(streams[stream]);
}

Stream stream_with(StreamId id) { return Stream(Stream::UNSAFE, kSecond, id); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kSecond.type(); }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kSecond; }
  Device exchangeDevice(Device) const override { return kSecond; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}

  Stream getStream(Device) const override { return stream_with(current_stream); }
  Stream getDefaultStream(Device) const override { return stream_with(0); }
  Stream exchangeStream(Stream next) const override { return stream_with(std::exchange(current_stream, next.id())); }
  Stream getNewStream(Device, int) const override {
    static std::atomic<StreamId> last{0};
    return stream_with(++last);
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    std::lock_guard lock(mutex);
    delete static_cast<Moment*>(std::exchange(*event, new Moment(streams[stream.id()])));
  }
  void block(void* event, const Stream& stream) const override {
    std::lock_guard lock(mutex);
    if (event) streams[stream.id()].follow(*static_cast<Moment*>(event));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Moment*>(event); }

  void synchronizeEvent(void* event) const override {
    std::lock_guard lock(mutex);
    ++waits;
    finished.follow(*static_cast<Moment*>(event));
  }
  void synchronizeStream(const Stream& stream) const override { wait_for(stream.id()); }
  void synchronizeDevice(DeviceIndex) const override {
    std::lock_guard lock(mutex);
    ++waits;
    for (auto& [_, moment] : streams) finished.follow(moment);
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// Memory

// It has a lock of its own, since a tensor may be freed anywhere.
struct Usage {
  std::mutex mutex;
  int64_t bytes = 0, peak = 0, capacity = INT64_MAX;

  void add(int64_t size) {
    std::lock_guard lock(mutex);
    TORCH_CHECK_WITH(OutOfMemoryError, size <= 0 || size <= capacity - bytes, "The second device is out of memory");
    peak = std::max(peak, bytes += size);
  }
  int64_t take_peak() {
    std::lock_guard lock(mutex);
    return std::exchange(peak, bytes);
  }
};
auto& on_device = *new Usage;
auto& in_pinned_memory = *new Usage;

struct Allocation {
  void* data;
  int64_t size;
  StreamId writer = 0;  // the last write's stream, and its number there
  long write = 0;

  ~Allocation() {
    c10::free_cpu(data);
    on_device.add(-size);
  }
};

struct DeviceMemory final : Allocator {
  DataPtr allocate(size_t size) override {
    on_device.add(size);
    auto* allocation = new Allocation{c10::alloc_cpu(size), int64_t(size)};
    return {allocation->data, allocation, [](void* self) { delete static_cast<Allocation*>(self); }, kSecond};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} device_memory;
REGISTER_ALLOCATOR(kPrivateUse1, &device_memory);

auto& pinned = *new std::map<const void*, int64_t>;  // sizes

struct PinnedMemory final : Allocator {
  DataPtr allocate(size_t size) override {
    std::lock_guard lock(mutex);
    void* data = c10::alloc_cpu(size);
    in_pinned_memory.add(pinned[data] = size);
    return {data, data, release, kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }

  static void release(void* data) {
    std::lock_guard lock(mutex);
    in_pinned_memory.add(-pinned[data]);
    pinned.erase(data);
    c10::free_cpu(data);
  }
} pinned_memory;

struct Hooks final : PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(mutex);
    return pinned.count(data);
  }
};

// The same memory as a tensor of the CPU. Every read and every write of the device's memory comes through here.
Tensor touch(const Tensor& tensor, bool writes) {
  if (tensor.is_cpu()) return tensor;
  TORCH_CHECK(!imitates_mps || owns_device, "MPS is used from another thread");
  TORCH_CHECK(!imitates_mps || tensor.scalar_type() != kDouble, "MPS has no float64");
  {
    std::lock_guard lock(mutex);
    auto& last = *static_cast<Allocation*>(tensor.storage().data_ptr().get_context());
    auto& now = streams[current_stream].writes;
    bool is_ordered = last.write <= std::max(now[last.writer], finished.writes[last.writer]);
    TORCH_CHECK(is_ordered, "Stream ", current_stream, " races with a write of stream ", last.writer);
    if (writes) last.writer = current_stream, last.write = ++now[current_stream];
  }
  return from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(kCPU));
}

// Kernels

Tensor allocate(IntArrayRef shape, optional<ScalarType> dtype, optional<Layout>, optional<Device>, optional<bool>,
                optional<MemoryFormat> format) {
  DispatchKeySet keys(DispatchKey::PrivateUse1);
  return at::detail::empty_generic(shape, &device_memory, keys, c10::dtype_or_default(dtype), format);
}

Tensor allocate_strided(IntArrayRef shape, IntArrayRef strides, optional<ScalarType> dtype, optional<Layout>,
                        optional<Device>, optional<bool>) {
  DispatchKeySet keys(DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(shape, strides, &device_memory, keys, c10::dtype_or_default(dtype));
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  touch(to, true).copy_(touch(from, false));
  if (!is_in_kernel && (from.is_cpu() || to.is_cpu())) {
    if (!non_blocking || !(from.is_cpu() ? from : to).is_pinned()) wait_for(current_stream);
  }
  return to;
}

Tensor copy_from_and_resize(const Tensor& from, const Tensor& to) {
  return copy_from(from, to.sizes() == from.sizes() ? to : to.resize_(from.sizes()), false);
}

// The plain operator does not declare that it writes the statistics, so they would not be copied back.
auto normalise_batch(const Tensor& input, const optional<Tensor>& weight, const optional<Tensor>& bias,
                     const optional<Tensor>& running_mean, const optional<Tensor>& running_var, bool training,
                     double momentum, double eps) {
  Tensor mean = running_mean.value_or(Tensor()), var = running_var.value_or(Tensor());
  return mean.defined() ? _native_batch_norm_legit(input, weight, bias, mean, var, training, momentum, eps)
                        : _native_batch_norm_legit(input, weight, bias, training, momentum, eps);
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  TORCH_CHECK(!imitates_mps || name != "aten::linalg_qr", "MPS has no QR");
  bool is_indexing = name == "aten::index" || name == "aten::_index_put_impl_";
  // The host needs the result, or its size.
  bool host_waits = op.hasTag(Tag::data_dependent_output) || (op.hasTag(Tag::dynamic_output_shape) && !is_indexing);
  for (const auto& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    for (const auto& value : argument.isList() ? argument.toListRef() : ArrayRef<IValue>(argument)) {
      if (!value.isTensor() || !value.toTensor().defined()) continue;
      const Tensor& tensor = value.toTensor();
      bool is_index = is_indexing && argument.isList();
      TORCH_CHECK(!tensor.is_cpu() || !tensor.dim() || is_index, "Tensors are on different devices in ", name);
      host_waits |= is_index && (tensor.is_cpu() || tensor.scalar_type() == kBool);
    }
  }
  auto leave = c10::make_scope_exit([before = std::exchange(is_in_kernel, true)] { is_in_kernel = before; });
  native::cpu_fallback(op, stack);
  if (host_waits) wait_for(current_stream);
}

auto on_cpu() { return torch::CppFunction::makeFromBoxedFunction<run_on_cpu>(); }

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(on_cpu()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  RegisterPrivateUse1HooksInterface(new Hooks);
  library.impl("empty.memory_format", allocate);
  library.impl("empty_strided", allocate_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("native_batch_norm", normalise_batch);
  // As on CUDA, moving a module keeps its parameter objects.
  library.impl("_has_compatible_shallow_copy_type", [](const Tensor&, const Tensor&) { return true; });
  // Their default kernels do not reach the fallback.
  library.impl("convolution", on_cpu());
  library.impl("convolution_backward", on_cpu());
  // These only arrange memory, so the CPU's kernels work as they are.
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("resize_", native::resize_);
  library.impl("set_.source_Storage", native::set_);
  library.impl("set_.source_Storage_storage_offset", native::set_storage_cpu_);
  library.impl("set_.source_Tensor", native::set_tensor_);
  library.impl("unfold", native::unfold);
  library.impl("view", native::view);
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {  // torch's macros expect that name
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(bmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(mm, lower_precision_fp)
}

TORCH_LIBRARY(second, library) {
  library.def("waits", []() -> int64_t { return waits; });
  library.def("take_peak", []() { return on_device.take_peak(); });
  library.def("take_pinned_peak", []() { return in_pinned_memory.take_peak(); });
  library.def("set_capacity", [](int64_t bytes) { on_device.capacity = bytes; });
  library.def("imitate_mps", [](bool on) { imitates_mps = owns_device = on; });
}
