"""Small optimizers in the styles that published ones have, each keeping its state in another place."""

from collections import OrderedDict, defaultdict, deque

import torch
from torch.optim import Optimizer


def with_gradients(optimizer):
    return [(group, p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


class Descent(Optimizer):
    """Subclasses choose the direction."""

    def __init__(self, parameters, lr=0.1, **defaults):
        super().__init__(parameters, {"lr": lr, **defaults})

    @torch.no_grad()
    def step(self, closure=None):
        self.begin_step()
        for group, parameter in with_gradients(self):
            parameter.sub_(self.direction(parameter, group), alpha=group["lr"])

    def begin_step(self):
        pass


class GlobalState(Descent):
    def begin_step(self):
        self.state["global"]["steps"] = self.state["global"].get("steps", 0) + 1

    def direction(self, parameter, group):
        return parameter.grad / self.state["global"]["steps"] ** 0.5


class GroupState(Descent):
    """As Prodigy keeps its estimates. One is a tensor that appears at the first step."""

    def begin_step(self):
        squares = sum(p.grad.square().sum() for _, p in with_gradients(self))
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            group["squares"] = group.get("squares", 1.0) + squares

    def direction(self, parameter, group):
        return parameter.grad / group["squares"].sqrt() * min(1.0, group["steps"] / 6)


class FurtherEntries(Descent):
    steps = 0

    def begin_step(self):
        self.steps += 1

    def direction(self, parameter, group):
        return parameter.grad / self.steps**0.5

    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.steps = state_dict["steps"]


class NestedState(Descent):
    """Containers, and tensors of other dtypes and shapes than their parameter."""

    def direction(self, parameter, group):
        state = self.state[parameter]
        if not state:
            state["recent"] = deque(maxlen=3)
            state["totals"] = {"steps": torch.zeros(2, dtype=torch.uint8), "norms": [None, torch.ones(1).double()]}
        state["recent"].append(parameter.grad.clone())
        state["totals"]["steps"].bitwise_xor_(torch.tensor([1, 0], dtype=torch.uint8))
        state["totals"]["norms"][1] += parameter.grad.norm()
        return (
            sum(state["recent"]) * (1 + state["totals"]["steps"][0].item()) / (3 * state["totals"]["norms"][1].item())
        )


class Noisy(Descent):
    """Langevin dynamics, from a generator of its own."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.generator = torch.Generator().manual_seed(0)

    def direction(self, parameter, group):
        return parameter.grad + 0.1 * torch.randn(parameter.shape, generator=self.generator)


class Projector:
    def __init__(self, gradient):
        self.scale = 1 / (1 + gradient.abs())


class Projecting(Descent):
    """As GaLore, it keeps an object for each parameter."""

    def direction(self, parameter, group):
        return parameter.grad * self.state[parameter].setdefault("projector", Projector(parameter.grad)).scale


class ScheduleFree(Optimizer):
    """In train mode the weights lie between the iterate and its average. In eval mode they are the average."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "mix": 0.9, "steps": 0, "is_training": False})

    def train(self):
        self._switch(True, lambda mix: 1 - mix)

    def eval(self):
        self._switch(False, lambda mix: 1 - 1 / mix)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            assert group["is_training"]
            group["steps"] += 1
        for group, parameter in with_gradients(self):
            iterate, part = self.state[parameter].setdefault("iterate", parameter.clone()), 1 / group["steps"]
            parameter.lerp_(iterate, part).sub_(parameter.grad, alpha=group["lr"] * (1 - group["mix"] * (1 - part)))
            iterate.sub_(parameter.grad, alpha=group["lr"])

    @torch.no_grad()
    def _switch(self, is_training, weight):
        for group in self.param_groups:
            if group["is_training"] != is_training:
                group["is_training"] = is_training
                for parameter in filter(self.state.get, group["params"]):
                    parameter.lerp_(self.state[parameter]["iterate"], weight(group["mix"]))


class Lookahead(Optimizer):
    """It is given a finished optimizer, and never calls its base class's constructor."""

    def __init__(self, base, period=4):
        self.base, self.period, self.steps = base, period, 0
        self.param_groups, self.defaults, self.state = base.param_groups, base.defaults, defaultdict(dict)
        self._optimizer_step_post_hooks = base._optimizer_step_post_hooks
        self._optimizer_step_pre_hooks = OrderedDict()

    def zero_grad(self):
        self.base.zero_grad()

    @torch.no_grad()
    def step(self, closure=None):
        for _, parameter in with_gradients(self):
            self.state[parameter].setdefault("slow", parameter.clone())
        self.base.step()
        self.steps += 1
        if self.steps % self.period == 0:
            for _, parameter in with_gradients(self):
                parameter.copy_(self.state[parameter]["slow"].lerp_(parameter, 0.5))

    def state_dict(self):
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        slow = [dict(self.state.get(parameter, {})) for parameter in parameters]
        return self.base.state_dict() | {"slow": slow, "steps": self.steps}

    def load_state_dict(self, state_dict):
        self.base.load_state_dict(state_dict)
        self.param_groups, self.steps = self.base.param_groups, state_dict["steps"]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        self.state = defaultdict(dict, zip(parameters, state_dict["slow"], strict=True))


class Sharing(Optimizer):
    """Built as SAM is: it makes its base, shares its groups, and leaves its state out of `state_dict()`."""

    def __init__(self, parameters, base, **options):
        super().__init__(parameters, options)
        self.base = base(self.param_groups, **options)
        self.param_groups = self.base.param_groups
        self.defaults.update(self.base.defaults)

    @torch.no_grad()
    def step(self, closure=None):
        for _, parameter in with_gradients(self):
            trend = self.state[parameter].setdefault("trend", torch.zeros_like(parameter))
            parameter.grad += trend.lerp_(parameter.grad, 0.2)
        self.base.step()


class TwoPasses(Sharing):
    """SAM itself, whose closure takes a second gradient at moved weights."""

    def step(self, closure=None):
        assert closure is not None, "This optimizer needs a closure."
        moves = [(parameter, 0.05 * parameter.grad) for _, parameter in with_gradients(self)]
        for parameter, move in moves:
            parameter.data += move
        closure()
        for parameter, move in moves:
            parameter.data -= move
        self.base.step()
