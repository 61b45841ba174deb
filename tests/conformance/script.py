"""What a training script builds before it meets Averager."""

import torch
from torch.nn.parameter import is_lazy

from tests.client.optim.learners import seeded
from tests.conformance.models import loss_of


class Script:
    def __init__(self, case, *, seed=0, is_wrapped=False):
        self._seed = seed
        self.module = seeded(case.model.build, seed)
        self.model = case.model.wrap(self.module) if is_wrapped and case.model.wrap else self.module
        self.inner = case.optimizer.build([p for p in self.model.parameters() if p.requires_grad])
        self.optimizers = self.inner if isinstance(self.inner, list) else [self.inner]
        self.schedulers = [case.scheduler(optimizer) for optimizer in self.optimizers if case.scheduler]
        self.has_modes = any(hasattr(optimizer, "eval") for optimizer in self.optimizers)
        if hasattr(self.module, "after_step"):
            self.optimizers[-1].register_step_post_hook(self.module.after_step)
        if seed:
            self._load_untrained_weights(seeded(case.model.build))

    def backward(self, inputs):
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        seeded(lambda: loss_of(self.model, inputs), self._seed).backward()  # a lazy model draws its weights here

    def step(self):
        for stepped in (*self.optimizers, *self.schedulers):
            stepped.step()

    def set_mode(self, mode):
        for optimizer in self.optimizers:
            if hasattr(optimizer, mode):
                getattr(optimizer, mode)()

    def state(self):
        """Copies of the parameters and buffers that have values."""
        return {name: t.detach().clone() for name, t in self.module.state_dict().items() if not is_lazy(t)}

    def weights(self):
        return [parameter.detach().clone() for parameter in self.module.parameters() if not is_lazy(parameter)]

    def evaluated_state(self):
        """Looking leaves no trace, although the way to eval mode and back rounds."""
        before = self.state()
        self.set_mode("eval")
        state = self.state()
        self.set_mode("train")
        self.module.load_state_dict(before)
        return state

    @torch.no_grad()
    def _load_untrained_weights(self, base):
        """They never travel, so every machine loads the same."""
        trained = {id(p) for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]}
        for own, given in zip(self.module.parameters(), base.parameters(), strict=True):
            if id(own) not in trained:
                own.copy_(given)
