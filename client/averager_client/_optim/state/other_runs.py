"""A script may train parts of one model in separate runs. Each then sees the other's part as frozen, and changing."""

import weakref

from averager.replica.inner import WrappedOptimizers
from averager_client._optim.state.parameters import Parameters

_wrapped_in_this_process: "weakref.WeakSet[WrappedOptimizers]" = weakref.WeakSet()


def register(wrapped: WrappedOptimizers) -> None:
    _wrapped_in_this_process.add(wrapped)


def without_their_parameters(frozen: Parameters, own: WrappedOptimizers) -> Parameters:
    theirs = set().union(*(other.parameter_ids for other in list(_wrapped_in_this_process) if other is not own))
    return {name: parameter for name, parameter in frozen.items() if id(parameter) not in theirs}
