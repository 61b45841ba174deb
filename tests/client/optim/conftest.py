import pytest

from averager_client._optim.catch_up import donor
from averager_client._optim.catch_up.catch_up import CatchUp


@pytest.fixture
def received(monkeypatch):
    """The kind, "snapshot" or "step", of each document that any trainer takes in while it catches up."""
    kinds, take_in = [], CatchUp._take_in

    def record(catch_up, document):
        kinds.extend(document)
        return take_in(catch_up, document)

    monkeypatch.setattr(CatchUp, "_take_in", record)
    return kinds


@pytest.fixture
def replace_first_document(monkeypatch):
    """Takes a coroutine function of (pipe, bytes), which sends the next donor's first document in its stead."""

    def install(replacement):
        send = donor._send

        async def first(pipe, document):
            monkeypatch.setattr(donor, "_send", send)
            await replacement(pipe, b"".join(document.pieces(2**20)))

        monkeypatch.setattr(donor, "_send", first)

    return install
