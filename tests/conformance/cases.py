"""Which combinations are tried, and which of them are refused."""

import itertools
import os
import random
from collections.abc import Callable
from typing import NamedTuple

from averager_client import DiLoCo, SwarmOptimizer
from tests.conformance.models import MODELS, Model
from tests.conformance.optimizers import Optimizer
from tests.conformance.schedulers import SCHEDULERS
from tests.conformance.story import EVALUATOR, LATE_JOINER, RESTART, STEADY

SEED = int(os.environ.get("CONFORMANCE_SEED", "0"))
WRAPPERS = [SwarmOptimizer, DiLoCo]

OUTRIGHT = [STEADY]
WHEN_STATE_IS_COPIED = [LATE_JOINER, RESTART, EVALUATOR]

# Every other case must match. By a part or a combination: when it is refused, and what the error must name.
REFUSALS = {
    "histogram": (OUTRIGHT, "positives"),
    "LBFGS": (OUTRIGHT, "LBFGS"),
    "two_passes": (OUTRIGHT, "closure"),
    "ReduceLROnPlateau": (OUTRIGHT, "ReduceLROnPlateau"),
    "projecting": (WHEN_STATE_IS_COPIED, "Projector"),
    "galore_torch.GaLoreAdamW": (WHEN_STATE_IS_COPIED, "GaLoreProjector"),
    ("DiLoCo", "lazy", "projecting"): (OUTRIGHT, "Projector"),  # lazy buffers cost a snapshot after one local step
    "pytorch_optimizer.SAM": (OUTRIGHT, "closure"),
}


class Case(NamedTuple):
    wrapper: type
    names: tuple[str, str, str]  # of the next three
    model: Model
    optimizer: Optimizer
    scheduler: Callable | None

    def __str__(self):
        return "-".join([self.wrapper.__name__, *self.names])

    @property
    def magnifies_rounding(self):
        return self.model.magnifies_rounding or self.optimizer.magnifies_rounding

    @property
    def refusals(self):
        """What the error must name, by situation."""
        keys = (self.wrapper.__name__, *self.names[:2]), *self.names
        situations, cause = next((REFUSALS[key] for key in keys if key in REFUSALS), ([], ""))
        return dict.fromkeys(situations, cause)


def sample(optimizers):
    """Each model, optimizer and scheduler under each wrapper."""
    return _covering(optimizers, lambda wrapper, *parts: {(wrapper, part) for part in parts})


def everything(optimizers):
    """Each model with each optimizer under each wrapper, and each scheduler with each of those three."""

    def meetings(wrapper, model, optimizer, scheduler):
        return {(wrapper, model, optimizer), *((scheduler, other) for other in (wrapper, model, optimizer))}

    return _covering(optimizers, meetings)


def _covering(optimizers, meetings):
    """Few cases that have all those meetings between them, found greedily in an order that the seed picks."""
    candidates = [
        Case(wrapper, (model, optimizer, scheduler), MODELS[model], optimizers[optimizer], SCHEDULERS[scheduler])
        for wrapper, model, optimizer, scheduler in itertools.product(WRAPPERS, MODELS, optimizers, SCHEDULERS)
        if _runs_on_one_machine(MODELS[model], optimizers[optimizer])
        and len(REFUSALS.keys() & {model, optimizer, scheduler}) <= 1
    ]
    random.Random(SEED).shuffle(candidates)
    chosen, seen = [], set()
    for wanted in (3, 2, 1):
        for case in candidates:
            if len(new := _shown_by(case, meetings) - seen) >= wanted:
                chosen.append(case)
                seen |= new
    return sorted(chosen, key=str)


def _shown_by(case, meetings):
    """A refusal shows nothing about the case's other parts. One at the start needs no more than one case."""
    met, refused = meetings(case.wrapper, *case.names), REFUSALS.keys() & case.names
    if any(REFUSALS[name][0] == OUTRIGHT for name in refused):
        return {(case.wrapper, *refused)}
    return {meeting for meeting in met if refused <= set(meeting)}


def _runs_on_one_machine(model, optimizer):
    return model.is_sparse == optimizer.is_sparse and not (model.is_lazy and optimizer.needs_shapes)
