"""Tiny models, each with one habit of real ones. All map `WIDTH` inputs to `OUTPUTS`."""

import copy
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from tests.support import noise

WIDTH, HIDDEN, OUTPUTS = 6, 5, 3
EXPERTS = 6


def batch(number, seat, size):
    """The last input routes a sample to an expert: another on each trainer, and others as time passes."""
    inputs = noise(size, WIDTH, seed=1000 * seat + number)
    inputs[:, -1] = (seat + number // 4) / EXPERTS
    return inputs


def loss_of(model, inputs):
    return (model(inputs) - inputs[:, :OUTPUTS].sin()).square().mean()


def plain():
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, OUTPUTS))


def tied():
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, plain())


def frozen_base():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH).requires_grad_(False), plain())


def parametrized():
    return nn.Sequential(spectral_norm(nn.Linear(WIDTH, HIDDEN)), nn.Tanh(), weight_norm(nn.Linear(HIDDEN, OUTPUTS)))


def normed():
    return nn.Sequential(nn.BatchNorm1d(WIDTH), plain())


def lazy():
    return nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(HIDDEN), nn.Tanh(), nn.LazyLinear(OUTPUTS))


def quantization_aware():
    model = nn.Sequential(quantization.QuantStub(), plain(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    with warnings.catch_warnings(action="ignore"):  # torch is moving this to another package
        return quantization.prepare_qat(model)


class Experts(nn.Module):
    """An expert without samples gets no gradient. The last never has any."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(WIDTH, HIDDEN)
        self.experts = nn.ModuleList(nn.Linear(HIDDEN, OUTPUTS) for _ in range(EXPERTS))

    def forward(self, inputs):
        hidden, routes = self.trunk(inputs).tanh(), (inputs[:, -1] * EXPERTS).round().long()
        outputs = torch.zeros(len(inputs), OUTPUTS)
        for route in routes.unique():
            outputs[routes == route] = self.experts[route](hidden[routes == route])
        return outputs


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, OUTPUTS, sparse=True)

    def forward(self, inputs):
        return self.table((10 * inputs[:, 0] + 20).long().clamp(0, 39))


class Codebook(nn.Module):
    """Its buffers learn by linear moving averages, so their mean over trainers is one machine's value."""

    def __init__(self):
        super().__init__()
        self.layers = plain()
        self.register_buffer("codes", torch.randn(WIDTH, OUTPUTS))
        self.register_buffer("levels", torch.tensor([-math.inf, 0.0, 1.0]))  # one place is constant
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("ages", torch.arange(OUTPUTS))  # they change alike on all trainers
        self.register_buffer("order", torch.randperm(OUTPUTS))

    def forward(self, inputs):
        outputs = self.layers(inputs)[:, self.order] + 0.1 * inputs @ self.codes + 0.1 * self.levels.exp()
        if self.training:
            self.codes = 0.8 * self.codes + 0.2 * inputs.T @ outputs.detach() / len(inputs)
            self.levels[1:].lerp_(inputs[:, :2].mean(0), 0.2)
            self.calls += 1
            self.ages += 1
        return outputs


class Teacher(nn.Module):
    """A hook of the optimizer keeps a moving average of a weight, which the forward pass uses."""

    def __init__(self):
        super().__init__()
        self.student = nn.Linear(WIDTH, OUTPUTS)
        self.register_buffer("teacher", torch.zeros(OUTPUTS, WIDTH))
        self.register_buffer("updates", torch.tensor(0))

    def forward(self, inputs):
        return self.student(inputs) + 0.1 * inputs @ self.teacher.T

    def after_step(self, *_):
        self.teacher.lerp_(self.student.weight.detach(), 0.3)
        self.updates += 1


class FrozenTeacher(nn.Module):
    """The same, with the average in a frozen copy of the layer, as self-distillation has it."""

    def __init__(self):
        super().__init__()
        self.student = nn.Linear(WIDTH, OUTPUTS)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, inputs):
        return self.student(inputs) + 0.1 * self.teacher(inputs)

    def after_step(self, *_):
        for average, parameter in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.3)


class Histogram(nn.Module):
    """Its integers differ between trainers, and no mean of them is right."""

    def __init__(self):
        super().__init__()
        self.layers = plain()
        self.register_buffer("positives", torch.zeros(WIDTH, dtype=torch.long))

    def forward(self, inputs):
        self.positives += (inputs > 0).sum(0)
        return self.layers(inputs)


def checkpointed(model):
    model[0] = checkpoint_wrapper(model[0])
    return model


def compiled(model):
    return torch.compile(model, backend="eager", dynamic=True)


class Model(NamedTuple):
    build: Callable
    wrap: Callable | None = None  # on every trainer but the first
    uses_batch_statistics: bool = False  # so one machine must take the trainers' batches one by one
    magnifies_rounding: bool = False
    is_lazy: bool = False
    is_sparse: bool = False


MODELS = {
    "plain": Model(plain),
    "tied": Model(tied),
    "frozen_base": Model(frozen_base),
    "parametrized": Model(parametrized),
    "checkpointed": Model(plain, wrap=checkpointed),
    "compiled": Model(plain, wrap=compiled),
    "data_parallel": Model(Codebook, wrap=nn.DataParallel),
    "normed": Model(normed, uses_batch_statistics=True),
    "lazy": Model(lazy, uses_batch_statistics=True, is_lazy=True),
    "quantization_aware": Model(quantization_aware, uses_batch_statistics=True, magnifies_rounding=True),
    "experts": Model(Experts),
    "embeddings": Model(Embeddings, is_sparse=True),
    "codebook": Model(Codebook),
    "teacher": Model(Teacher),
    "frozen_teacher": Model(FrozenTeacher),
    "histogram": Model(Histogram),
}
