import functools
import inspect
import math

import pytest

CAUSE = "Injected"


class Injected(Exception):
    """No code expects this."""


class Saboteur:
    def __init__(self, monkeypatch):
        self.logged = []
        self._monkeypatch = monkeypatch

    def once(self, owner, name, when=lambda *_: True):
        self.always(owner, name, when, times=1)

    def always(self, owner, name, when=lambda *_: True, times=math.inf):
        """Makes a function raise in those of its calls whose arguments meet the condition."""
        original = getattr(owner, name)

        def strike(arguments):
            nonlocal times
            if times and when(*arguments):
                times -= 1
                raise Injected(name)

        def plain(*arguments, **options):
            strike(arguments)
            return original(*arguments, **options)

        async def awaitable(*arguments, **options):
            strike(arguments)
            return await original(*arguments, **options)

        replacement = awaitable if inspect.iscoroutinefunction(original) else plain
        self._monkeypatch.setattr(owner, name, functools.wraps(original)(replacement))

    def filter(self, record):
        """Keeps the injected errors out of the log that must hold none."""
        if is_injected := bool(record.exc_info) and CAUSE in repr(record.exc_info[1]):
            self.logged.append(record.getMessage())
        return not is_injected


@pytest.fixture
def sabotage(monkeypatch, caplog):
    """Every test must get its failure logged, with the traceback."""
    caplog.handler.addFilter(saboteur := Saboteur(monkeypatch))
    yield saboteur
    caplog.handler.removeFilter(saboteur)
    assert saboteur.logged
