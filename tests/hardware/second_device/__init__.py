"""A device named "second" for torch, on any machine that has a C++ compiler. `backend.cpp` says how it behaves."""

import contextlib
import fcntl
import hashlib
import subprocess
import types
from pathlib import Path

import torch

from averager.compression import devices

NAME = "second"
COMPILER = "c++"

_SOURCE = Path(__file__).with_name("backend.cpp")
_CACHE = Path.home() / ".cache" / "averager"


def register():
    """Call it once, before the first backward pass. The process then has no other accelerator."""
    torch.ops.load_library(_built())
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _like_torch_cuda())
    devices.WITH_STREAMS.add(NAME)


def waits():
    """How often the host has waited for the device so far, on all threads."""
    return torch.ops.second.waits()


def take_peak_bytes():
    """The most that the device has held since the last call."""
    return torch.ops.second.take_peak()


def take_peak_pinned_bytes():
    return torch.ops.second.take_pinned_peak()


@contextlib.contextmanager
def with_room_for(more_bytes):
    """Inside, the device runs out of memory once it holds this much more than now."""
    take_peak_bytes()
    torch.ops.second.set_capacity(take_peak_bytes() + more_bytes)
    try:
        yield
    finally:
        torch.ops.second.set_capacity(2**62)


@contextlib.contextmanager
def as_strict_as_mps():
    """Inside, the device belongs to this thread, and has no float64 and no QR."""
    torch.ops.second.imitate_mps(True)
    devices.WITH_STREAMS.remove(NAME)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        devices.WITH_STREAMS.add(NAME)
        torch.ops.second.imitate_mps(False)


def _built():
    """It is compiled once for each source and each release of torch."""
    digest = hashlib.sha256(_SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()
    library, home = _CACHE / f"second-device-{digest[:16]}.so", Path(torch.__file__).parent
    _CACHE.mkdir(parents=True, exist_ok=True)
    with _SOURCE.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # all of pytest's workers come at once
        if not library.exists():
            draft = library.with_suffix(".draft")
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([COMPILER, _SOURCE, *flags, "-o", draft], check=True)
            draft.rename(library)
    return library


def _like_torch_cuda():
    module = types.ModuleType(f"torch.{NAME}")
    module.is_available = module.is_initialized = lambda: True
    module.device_count = lambda: 1
    module.current_device = lambda: 0
    module.device = contextlib.nullcontext
    module.Stream = torch.Stream
    module.stream = _current
    module.current_stream = torch.accelerator.current_stream
    module.synchronize = torch.accelerator.synchronize
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    # Its random numbers come from the CPU's generator.
    module.manual_seed_all = module.set_rng_state = lambda *_: None
    module.get_rng_state = lambda _: None
    module._is_in_bad_fork = lambda: False
    return module


@contextlib.contextmanager
def _current(stream):
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)
