"""A script may train parts of one model in separate runs. Each then sees the other's part as frozen, and changing."""

import weakref

from averager.replica.inner import WrappedOptimizers
from averager_client._link.link import PeerLink
from averager_client._optim.state.parameters import Parameters

_newest: "weakref.WeakValueDictionary[PeerLink, WrappedOptimizers]" = weakref.WeakValueDictionary()


def register(link: PeerLink, wrapped: WrappedOptimizers) -> None:
    _newest[link] = wrapped


def without_their_parameters(frozen: Parameters, own: PeerLink) -> Parameters:
    others = [wrapped for link, wrapped in list(_newest.items()) if link is not own and not link.is_closed]
    theirs = set().union(*(wrapped.parameter_ids for wrapped in others))
    return {name: parameter for name, parameter in frozen.items() if id(parameter) not in theirs}
