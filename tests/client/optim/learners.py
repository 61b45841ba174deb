"""Tiny training loops, and the one machine that they are compared with."""

import functools
import io

import torch
from torch import nn

from averager_client import DiLoCo, SwarmOptimizer
from tests import hardware
from tests.support import noise, together

WIDTH = 32  # PowerSGD leaves narrower matrices dense
BATCH = 8

sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
plain_sgd = functools.partial(torch.optim.SGD, lr=1.0)
adamw = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-4)  # a tiny eps would magnify rounding


def seeded(build, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build().to(hardware.device)


def mlp(seed=0, hidden=64):
    return seeded(lambda: nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, 4)), seed)


def normed(seed=0):
    return seeded(lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 4)), seed)


class Dial(nn.Module):
    """Zeros, for tests that set gradients by hand."""

    def __init__(self, *shape, dtype=torch.float32):
        super().__init__()
        self.value = nn.Parameter(torch.zeros(shape or (1,), dtype=dtype, device=hardware.device))


def batch(step, trainer=0, size=BATCH):
    return noise(size, WIDTH, seed=1000 * trainer + step).to(hardware.device)


def loss_of(model, inputs):
    """Regression on a fixed function of the inputs."""
    outputs = model(inputs.to(next(model.parameters()).dtype)).float()
    return (outputs - inputs[:, :4].sin()).square().mean()


class Loop:
    """An ordinary loop on one machine."""

    def __init__(self, model=None, inner=sgd, *, schedule=None, max_grad_norm=None, loss=loss_of):
        self.model = (mlp() if model is None else model).to(hardware.device)
        self.inner = self.optimizer = inner(self.model.parameters())
        self.scheduler = schedule and schedule(self.inner)
        self.loss = loss
        self._max_grad_norm = max_grad_norm

    def backward(self, inputs):
        self.optimizer.zero_grad()
        self.loss(self.model, inputs.to(hardware.device)).backward()

    def step(self, inputs):
        self.backward(inputs)
        if self._max_grad_norm:
            nn.utils.clip_grad_norm_(self.model.parameters(), self._max_grad_norm)
        self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()

    @property
    def lr(self):
        return self.optimizer.param_groups[0]["lr"]


class Learner(Loop):
    """The same loop in a swarm."""

    def __init__(self, averager, model=None, inner=sgd, *, kind=SwarmOptimizer, schedule=None, loss=loss_of, **options):
        super().__init__(model, inner, schedule=schedule, loss=loss)
        self.averager = averager
        self.optimizer = kind(self.model, self.inner, averager, batch_size=BATCH, scheduler=self.scheduler, **options)

    def step(self, inputs):
        self.backward(inputs)
        self.optimizer.step(batch_size=len(inputs))

    def push(self, gradient, samples=BATCH):
        """Steps with that value in every gradient."""
        for parameter in self.model.parameters():
            parameter.grad = torch.full_like(parameter, gradient)
        self.optimizer.step(batch_size=samples)

    @property
    def name(self):
        return self.averager._link.trainer.name

    @property
    def shared(self):
        """What must be equal on all trainers, master weights and the inner optimizer's state included."""
        shared = self.optimizer.state_dict()["shared"]
        if isinstance(self.optimizer, DiLoCo):
            del shared["inner"]["state"], shared["inner"]["layouts"]  # there each trainer has its own
        return shared


def alone(swarm, *arguments, run="default", compression="fp32", **options):
    """A learner that needs nobody else, but waits for any who have joined."""
    averager = swarm.trainer(run, min_trainers=1, patience=60, compression=compression)
    return Learner(averager, *arguments, **options)


def miss(learner, others, steps, *, first=0):
    """The others take steps without it."""
    with learner.averager.paused():
        train(others, steps, first=first)


def step_together(learners, batches):
    together(*(functools.partial(own.step, inputs) for own, inputs in zip(learners, batches, strict=True)))


def train(learners, steps, *, first=0, reference=None, sizes=None):
    """Each learner gets batches of its own, and the reference gets them all."""
    for step in range(first, first + steps):
        batches = [batch(step, index, size) for index, size in enumerate(sizes or [BATCH] * len(learners))]
        step_together(learners, batches)
        if reference:
            reference.step(torch.cat(batches))


def through_a_file(learner):
    file = io.BytesIO()
    torch.save(learner.optimizer.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_same(one, other):
    """Bit for bit, through any tree of tensors and plain values."""
    if isinstance(one, dict):
        assert one.keys() == other.keys()
        for key in one:
            assert_same(one[key], other[key])
    elif isinstance(one, list | tuple):
        assert (type(one), len(one)) == (type(other), len(other))
        for pair in zip(one, other, strict=True):
            assert_same(*pair)
    elif isinstance(one, torch.Tensor):
        torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True, check_device=False)
    else:
        assert (type(one), repr(one)) == (type(other), repr(other))


def assert_identical(*learners):
    for other in learners[1:]:
        assert_same(learners[0].model.state_dict(), other.model.state_dict())
        assert_same(learners[0].shared, other.shared)


def assert_follows(reference, *learners):
    """To rounding."""
    for learner in learners:
        torch.testing.assert_close(learner.model.state_dict(), reference.model.state_dict(), rtol=1e-5, atol=2e-6)
