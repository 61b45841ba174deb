"""What each trainer should hold, worked out with plain torch. Batches come by seat, and seat 0 is always there."""

from collections import defaultdict

import torch

from tests.conformance.script import Script

SEATS = range(3)
LOCAL_STEPS = 2
OUTER = {"lr": 0.7, "momentum": 0.5}


class BufferMerger:
    """Merges buffers and frozen parameters into the first module, which keeps its own counters."""

    def __init__(self):
        self._last_integers = defaultdict(int)

    def __call__(self, modules, sizes):
        untrained = ([*m.buffers(), *(p for p in m.parameters() if not p.requires_grad)] for m in modules)
        for index, tensors in enumerate(zip(*untrained, strict=True)):
            if tensors[0].is_floating_point():
                tensors[0].copy_(mean(tensors, sizes))
            elif tensors[0].numel() > 1:  # the nearest integer to the mean; of two, the one that makes the change even
                last = self._last_integers[index]
                tensors[0].copy_(last + mean([tensor - last for tensor in tensors], sizes).round())
                self._last_integers[index] = tensors[0].clone()


class OneMachine:
    def __init__(self, case):
        self._merge_buffers = BufferMerger()
        self._takes_batches_apart = case.model.uses_batch_statistics or case.magnifies_rounding
        self._scripts = [Script(case) for _ in (SEATS if self._takes_batches_apart else [0])]
        self._scripts[0].set_mode("train")

    def script(self, seat):
        return self._scripts[0]

    def step(self, batches):
        machine, *copies = self._scripts
        if self._takes_batches_apart:
            self._accumulate(batches)
        else:
            machine.backward(torch.cat(list(batches.values())))
        machine.step()
        for copy in copies:
            copy.module.load_state_dict(machine.module.state_dict())

    def _accumulate(self, batches):
        """Gradient accumulation, in which each batch starts from the same buffers."""
        for seat, inputs in batches.items():
            self._scripts[seat].backward(inputs)
        modules, sizes = [self._scripts[seat].module for seat in batches], list(map(len, batches.values()))
        for parameters in zip(*map(trainable, modules), strict=True):
            parameters[0].grad = mean([parameter.grad for parameter in parameters], sizes)
        self._merge_buffers(modules, sizes)


class PlainDiloco:
    """A late joiner starts with its donor's inner state, so until then its seat repeats what seat 0 does."""

    def __init__(self, case):
        self._scripts = [Script(case) for _ in SEATS]
        for script in self._scripts:
            script.set_mode("train")
        self._merge_buffers = BufferMerger()
        self._outer, self._batches, self._used = None, 0, set()

    def script(self, seat):
        return self._scripts[seat]

    def step(self, batches):
        for seat, script in enumerate(self._scripts):
            script.backward(batches.get(seat, batches[0]))
            self._used |= {index for index, p in enumerate(trainable(script.module)) if p.grad is not None}
            self._outer = self._outer or self._outer_optimizer(script.module)
            script.step()
        self._batches += 1
        if self._batches % LOCAL_STEPS == 0:
            self._outer_step([self._scripts[seat].module for seat in batches], list(map(len, batches.values())))

    @staticmethod
    def _outer_optimizer(module):
        return torch.optim.SGD([p.detach().clone() for p in trainable(module)], nesterov=True, **OUTER)

    @torch.no_grad()
    def _outer_step(self, modules, sizes):
        anchors = self._outer.param_groups[0]["params"]
        for index, (anchor, *ends) in enumerate(zip(anchors, *map(trainable, modules), strict=True)):
            anchor.grad = mean([anchor - end for end in ends], sizes) if index in self._used else None
        self._outer.step()
        self._used.clear()
        self._merge_buffers(modules, sizes)
        for parameter, anchor in zip(trainable(modules[0]), anchors, strict=True):
            parameter.copy_(anchor)
        for script in self._scripts[1:]:
            script.module.load_state_dict(modules[0].state_dict())


def mean(tensors, sizes):
    """A missing gradient counts as zeros, unless all are missing."""
    parts = [tensor * (size / sum(sizes)) for tensor, size in zip(tensors, sizes, strict=True) if tensor is not None]
    return sum(parts[1:], parts[0]) if parts else None


def trainable(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
