"""State in the attributes of an optimizer, or of an object that it holds.

An attribute is state if it holds tensors, or has changed since the optimizer was wrapped. The rest are the script's
set-up, which every trainer has, and which may describe its own machine.
"""

from collections.abc import Callable, Mapping
from typing import Any

from averager.replica.documents import plain_copy, plain_part
from averager.replica.inner.naming import Naming
from averager.replica.trees import opaque_in, tensors_in


class Attributes:
    def __init__(self, values: dict[str, Any], is_state: Callable[[str, Any], bool] = lambda *_: True) -> None:
        """`values` is the live dictionary. `is_state` rules entries out that are dealt with elsewhere."""
        self._values, self._is_state = values, is_state
        self._initial = plain_part({key: value for key, value in self.current().items() if not tensors_in(value)})
        self._initial_sets = {key: value.copy() for key, value in self.current().items() if type(value) is set}
        self._initial_reprs = {key: _opaque_reprs(value) for key, value in self.current().items()}

    def current(self) -> dict[str, Any]:
        return {key: value for key, value in self._values.copy().items() if self._is_state(key, value)}

    def read(self, naming: Naming) -> dict[str, Any]:
        return naming.plain_part({key: value for key, value in self.current().items() if self._has_changed(key, value)})

    def require_nothing_lost(self, naming: Naming) -> None:
        """Raises if a value has changed that cannot be saved, as far as its `repr` shows."""
        for key, value in self.current().items():
            if _opaque_reprs(value) != self._initial_reprs.get(key, []):
                naming.named(value)

    def write(self, saved: Mapping[str, Any], naming: Naming) -> None:
        for key in self.read(naming).keys() - saved.keys():
            if key in self._initial:
                self._values[key] = naming.placed(plain_copy(self._initial[key]), like=self._values[key])
            elif key in self._initial_sets:
                self._values[key] = self._initial_sets[key].copy()
        for key, value in saved.items():
            own = self._values.get(key)
            if self._is_state(key, own) and not callable(own):
                self._values[key] = naming.placed(value, like=own)

    def _has_changed(self, key: str, value: Any) -> bool:
        if type(value) is set:
            return value != self._initial_sets.get(key)
        if key not in self._initial or tensors_in(value):
            return True
        return plain_part({key: value}) != {key: self._initial[key]}


def _opaque_reprs(value: Any) -> list[str]:
    return list(map(repr, opaque_in(value)))
