"""Optimizers that keep their state in unusual places, as published ones do."""

import collections
import itertools
import random

import numpy as np
import torch


class Custom(torch.optim.Optimizer):
    """Gradient descent, on whatever `direction` makes of a gradient."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        self.begin_step()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.sub_(self.direction(parameter, group), alpha=group["lr"])

    def begin_step(self):
        pass


class CountsInState(Custom):
    def begin_step(self):
        self.state["global"]["steps"] = self.state["global"].get("steps", 0) + 1

    def direction(self, parameter, group):
        return parameter.grad / self.state["global"]["steps"]


class CountsInAttribute(Custom):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.phase, self.largest = 0, collections.defaultdict(float)

    def begin_step(self):
        self.phase = (self.phase + 1) % 3

    def direction(self, parameter, group):
        self.largest[parameter] = max(self.largest[parameter], float(parameter.grad.norm()))
        return parameter.grad / (1 + self.phase + self.largest[parameter])


class CountsInGroups(Custom):
    def direction(self, parameter, group):
        group["seen"] = group.get("seen", torch.zeros(())) + 1
        return parameter.grad * group["seen"].rsqrt()


class CountsInSecret(Custom):
    """Only its own `state_dict` knows where the count is."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.clock = bytearray(1)

    def begin_step(self):
        self.clock[0] += 1

    def direction(self, parameter, group):
        return parameter.grad / self.clock[0]

    def state_dict(self):
        return super().state_dict() | {"steps": self.clock[0]}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.clock[0] = state["steps"]


class KeepsOddTensors(Custom):
    """Torch's own loading would cast the integers to floats. Its entries are under the parameters' ids."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.random = torch.Generator().manual_seed(0)

    def direction(self, parameter, group):
        state = self.state[id(parameter)]
        state["mask"] = state.get("mask", torch.ones_like(parameter, dtype=torch.uint8)) ^ 1
        state.setdefault("recent", collections.deque(maxlen=2)).append(parameter.grad.clone())
        noise = torch.randn(parameter.shape, generator=self.random).to(parameter.device)
        return sum(state["recent"]) * state["mask"] + noise / 100


class KeepsColumns(Custom):
    def direction(self, parameter, group):
        self.state[parameter].setdefault("first", [parameter.grad.clone().t()])
        return parameter.grad


class Projector:
    def __init__(self):
        self.uses = 0


class KeepsObjects(Custom):
    def direction(self, parameter, group):
        self.state[parameter].setdefault("projector", Projector()).uses += 1
        return parameter.grad


class MakesObjectsLater(Custom):
    def direction(self, parameter, group):
        group.setdefault("projector", Projector()).uses += 1
        return parameter.grad


class CountsInAnIterator(Custom):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.steps = itertools.count(1)

    def direction(self, parameter, group):
        return parameter.grad / next(self.steps)


class Unseeded(Custom):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.sources = [np.random.default_rng(), np.random.Generator(np.random.MT19937()), np.random.RandomState()]

    def direction(self, parameter, group):
        return parameter.grad * sum(source.random() for source in self.sources)


class CountsInObjects(Custom):
    """Every trainer makes these helpers itself, so their fields can be filled in."""

    def __init__(self, parameters):
        super().__init__([{"params": parameters, "projector": Projector()}])
        self.projectors, self.steps_seen, self.sums = [Projector()], set(), np.zeros(2)
        self.projectors[0].total = torch.zeros(())
        self.random, self.numpy_random = random.Random(0), np.random.default_rng(0)

    def begin_step(self):
        self.defaults["steps"] = self.defaults.get("steps", 0) + 1
        self.steps_seen.add(self.defaults["steps"])
        self.sums += self.random.random(), self.numpy_random.random()
        self.projectors[0].total += 1

    def direction(self, parameter, group):
        group["projector"].uses += 1
        counts = group["projector"].uses, self.projectors[0].total, sum(self.steps_seen), self.sums.sum()
        return parameter.grad * (10 / float(sum(counts)))


class Noisy(Custom):
    def direction(self, parameter, group):
        return parameter.grad + torch.randn_like(parameter) * random.random() * np.random.rand()


class Lookahead(torch.optim.Optimizer):
    """It shares its groups with the optimizer that it wraps, and each has state of its own."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.AdamW(self.param_groups, lr=0.01, eps=1e-4)
        self.param_groups, self.steps = self.base.param_groups, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.base.step()
        self.steps += 1
        for parameter in self.param_groups[0]["params"] if self.steps % 2 == 0 else ():
            parameter.copy_(self.state[parameter].setdefault("slow", parameter.clone()).lerp_(parameter, 0.5))


class TwoPasses(Custom):
    def step(self, closure=None):
        assert closure is not None, "This optimizer requires a closure"


class ScheduleFree(Custom):
    """It trains halfway between the iterate and its average, and evaluates the average."""

    def __init__(self, parameters):
        super().__init__([{"params": parameters, "steps": 0, "train_mode": False}])

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        assert group["train_mode"]
        group["steps"] += 1
        for parameter in group["params"]:
            iterate = self.state[parameter].setdefault("iterate", parameter.clone())
            average = 2 * parameter - iterate
            iterate -= group["lr"] * parameter.grad
            parameter.copy_(average.lerp(iterate, 1 / group["steps"]).lerp(iterate, 0.5))

    def train(self):
        self._switch(True, 0.5)

    def eval(self):
        self._switch(False, -1.0)

    @torch.no_grad()
    def _switch(self, train_mode, towards_iterate):
        if self.param_groups[0]["train_mode"] != train_mode:
            self.param_groups[0]["train_mode"] = train_mode
            for parameter, state in self.state.items():
                parameter.lerp_(state["iterate"], towards_iterate)
