"""Every class of `torch.optim`, and the other styles. A tiny `eps` would magnify rounding, so none is used."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import optim

from tests.client.optim.learners import adamw, sgd
from tests.conformance import homemade


class Optimizer(NamedTuple):
    build: Callable  # from a list of parameters, to an optimizer or a list of them
    magnifies_rounding: bool = False  # by taking signs, or by working in 16 bits
    needs_shapes: bool = False  # when it is built, which rules out lazy parameters
    is_sparse: bool = False


def matrices(parameters):
    return [parameter for parameter in parameters if parameter.dim() == 2]


def vectors(parameters):
    return [parameter for parameter in parameters if parameter.dim() != 2]


def muon(parameters):
    return optim.Muon(matrices(parameters), lr=0.02)


def muon_with_adamw(parameters):
    return [muon(parameters), adamw(vectors(parameters))]


def two_groups(parameters):
    return adamw([{"params": parameters[1::2], "lr": 0.02, "weight_decay": 0.0}, {"params": parameters[::2]}])


def lookahead(parameters):
    return homemade.Lookahead(adamw(parameters))


def mixed_list(parameters):
    """A list, of which one member has modes and one wraps another."""
    return [homemade.ScheduleFree(parameters[-1:]), lookahead(parameters[:-1])]


OPTIMIZERS = {
    "Adadelta": Optimizer(partial(optim.Adadelta, lr=1.0, eps=1e-4)),
    "Adafactor": Optimizer(partial(optim.Adafactor, lr=0.02), magnifies_rounding=True),
    "Adagrad": Optimizer(partial(optim.Adagrad, lr=0.03, lr_decay=0.1, eps=1e-3), needs_shapes=True),
    "Adam": Optimizer(partial(optim.Adam, lr=0.01, eps=1e-3, amsgrad=True, weight_decay=0.01)),
    "Adamax": Optimizer(partial(optim.Adamax, lr=0.01, eps=1e-3)),
    "AdamW": Optimizer(adamw),
    "ASGD": Optimizer(partial(optim.ASGD, lr=0.1, lambd=0.1, t0=2)),
    "LBFGS": Optimizer(optim.LBFGS),
    "Muon": Optimizer(muon, magnifies_rounding=True, needs_shapes=True),
    "NAdam": Optimizer(partial(optim.NAdam, lr=0.01, eps=1e-3)),
    "RAdam": Optimizer(partial(optim.RAdam, lr=0.03, eps=1e-3)),
    "RMSprop": Optimizer(partial(optim.RMSprop, lr=0.003, eps=1e-3, momentum=0.5, centered=True)),
    "Rprop": Optimizer(optim.Rprop, magnifies_rounding=True),
    "SGD": Optimizer(sgd),
    "SparseAdam": Optimizer(partial(optim.SparseAdam, lr=0.01, eps=1e-3), is_sparse=True),
    "fused": Optimizer(partial(adamw, fused=True)),
    "tensor_lr": Optimizer(lambda parameters: adamw(parameters, lr=torch.tensor(0.01))),
    "two_groups": Optimizer(two_groups),
    "muon_with_adamw": Optimizer(muon_with_adamw, magnifies_rounding=True, needs_shapes=True),
    "mixed_list": Optimizer(mixed_list),
    "lookahead": Optimizer(lookahead),
    "sharing": Optimizer(partial(homemade.Sharing, base=sgd, lr=0.05)),
    "two_passes": Optimizer(partial(homemade.TwoPasses, base=sgd, lr=0.05)),
    "schedule_free": Optimizer(homemade.ScheduleFree),
    "global_state": Optimizer(homemade.GlobalState),
    "group_state": Optimizer(homemade.GroupState),
    "further_entries": Optimizer(homemade.FurtherEntries),
    "nested_state": Optimizer(homemade.NestedState),
    "noisy": Optimizer(homemade.Noisy),
    "projecting": Optimizer(homemade.Projecting),
}
