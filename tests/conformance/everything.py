"""The full form, which `make conformance` runs."""

import pytest

from tests.conformance.cases import everything
from tests.conformance.optimizers import OPTIMIZERS
from tests.conformance.third_party import THIRD_PARTY


@pytest.mark.parametrize("case", everything(OPTIMIZERS | THIRD_PARTY), ids=str)
def test_it_matches_one_machine_or_is_refused(check, case):
    check(case)
