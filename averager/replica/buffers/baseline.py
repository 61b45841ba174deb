"""The buffers as of the last step, against which a trainer's own changes are found and undone.

Each buffer has a copy here, or else an excerpt: frozen tensors and large tables of integers may be most of a model.
One that turns out to change gets a copy from then on.
"""

import logging
from collections.abc import Iterable
from typing import Self

import torch

from averager.compression.compressors.base import Named
from averager.errors import ConfigError
from averager.replica.buffers.comparing import differs, excerpt, moved_from, names_where
from averager.replica.buffers.slots import Slots, fit

logger = logging.getLogger("averager")

_LARGEST_INTEGER_COPY = 2**16  # values. A larger table of integers is likely to be packed weights.


class Baseline:
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self.copies: dict[str, torch.Tensor] = {}
        self.excerpts: dict[str, torch.Tensor] = {}
        self.learned: set[str] = set()  # those that some step has changed
        self._rewritten: set[str] = set()  # those among them whose shape stayed as it was
        self._caches: set[str] = set()
        for name, buffer in slots.read().items():
            self.record(name, buffer, is_shared=name not in slots.frozen)

    def record(self, name: str, value: torch.Tensor, *, is_shared: bool = True) -> None:
        is_packed = not (value.is_floating_point() or value.is_complex()) and value.numel() > _LARGEST_INTEGER_COPY
        if name in self.learned or (is_shared and not is_packed):
            self.copies[name] = value.clone()
            self.excerpts.pop(name, None)
        else:
            self.excerpts[name] = excerpt(value).clone()
            self.copies.pop(name, None)

    def learn(self, values: Named) -> None:
        self.learned.update(values)
        for name, value in values.items():
            if name in self.copies and self.copies[name].shape == value.shape:
                self._rewritten.add(name)
            self.record(name, value)

    def old(self, name: str, like: torch.Tensor) -> torch.Tensor | None:
        """The copy, if it has that shape."""
        copy = self.copies.get(name)
        return copy.to(like) if copy is not None and copy.shape == like.shape else None

    def changed(self, live: Named) -> set[str]:
        return {*self.changed_copies(live), *moved_from(self.excerpts, live, beyond_rounding=True)}

    def changed_copies(self, live: Named) -> list[str]:
        """New buffers count as changed."""
        self._note_caches(live)
        names = [name for name in live if name not in self.excerpts and name not in self._caches]
        return names_where({name: differs(live[name], self.copies.get(name)) for name in names})

    def go_back_to(self, earlier: Self, *, may_have_loaded: bool) -> set[str]:
        """Takes on the earlier values where they still hold, and returns the names of the other copies."""
        known: Iterable[str] = self.copies.keys() & earlier.copies.keys()
        if may_have_loaded:
            known = set(known) - set(names_where({n: differs(self.copies[n], earlier.copies[n]) for n in known}))
        else:
            self.excerpts.update({name: old for name, old in earlier.excerpts.items() if name in self.excerpts})
        self.copies.update({name: earlier.copies[name].to(self.copies[name]) for name in known})
        return self.copies.keys() - known

    def _note_caches(self, live: Named) -> None:
        """A cache is a table that changes only by being rebuilt in another shape, as a position encoding may be."""
        for name in [name for name in self.copies if name in live and not fit(live[name], self.copies[name])]:
            if name in self._rewritten or not self._slots.is_table(name, live[name]):
                advice = "If it is a cache, register it with persistent=False."
                raise ConfigError(f"Buffer {name!r} has changed shape. {advice}")
            if name not in self._caches:
                self._caches.add(name)
                logger.warning("Buffer %r has changed shape, so it is taken for a cache, and is not averaged.", name)
