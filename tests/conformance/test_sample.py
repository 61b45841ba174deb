import inspect
import itertools

import pytest
import torch

from averager_client import DiLoCo, SwarmOptimizer
from tests.conformance.cases import Case, sample
from tests.conformance.homemade import Descent
from tests.conformance.models import MODELS
from tests.conformance.optimizers import OPTIMIZERS, Optimizer
from tests.conformance.schedulers import SCHEDULERS


@pytest.mark.parametrize("case", sample(OPTIMIZERS), ids=str)
def test_it_matches_one_machine_or_is_refused(check, case):
    check(case)


@pytest.mark.parametrize("wrapper", [SwarmOptimizer, DiLoCo])
def test_state_that_does_not_travel_is_noticed(check, wrapper):
    def hiding(parameters):
        optimizer, calls = Descent(parameters), itertools.count(1)  # no replica can see into a closure
        optimizer.direction = lambda parameter, _: parameter.grad / next(calls) ** 0.5
        return optimizer

    with pytest.raises(AssertionError, match="Seat 2 differs"):
        check(Case(wrapper, ("plain", "hiding", "constant"), MODELS["plain"], Optimizer(hiding), None))


@pytest.mark.parametrize(
    ("module", "base", "listed"),
    [
        (torch.optim, torch.optim.Optimizer, OPTIMIZERS),
        (torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler, SCHEDULERS),
    ],
    ids=["optimizers", "schedulers"],
)
def test_every_class_of_torch_is_listed(module, base, listed):
    classes = inspect.getmembers(module, lambda member: inspect.isclass(member) and issubclass(member, base))
    assert {name for name, _ in classes if not name.startswith("_")} - listed.keys() == {base.__name__}
