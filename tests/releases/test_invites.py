"""Invites and revocations that a release wrote hold in today's code."""

import pytest
import torch

from tests.releases.processes import raises_in_worker
from tests.releases.sides import line_of


def test_an_invite_joins_todays_swarm_from_todays_trainer_and_server(old, new):
    hub = new.server()
    lasting, expiring = old.invite("Zoë Müller"), old.invite("ada", "--expires", "7d")
    (new.folder / "ada.invite").write_text(f"{expiring}\n")
    server = new.server("--join", hub.address, "--secret-file", "ada.invite", AVERAGER_SECRET=None)
    volunteers = {
        "Zoë Müller": new.trainer("one", join=hub.address, secret=lasting, min_trainers=1),
        "ada": new.trainer("another", peer=server.address, secret=expiring, min_trainers=1),
    }
    for name, volunteer in volunteers.items():
        assert volunteer.average([torch.ones(3)])["trainers"] == (f"{name}/{volunteer.name()}",)
        assert line_of(volunteer, volunteer.status())["invite"] == name


@pytest.mark.parametrize("flags", [("--state-dir", "kept"), ()], ids=["named-folder", "default-folder"])
def test_a_saved_revocation_still_shuts_out(old, new, flags):
    revoked, welcome = old.invite("Zoë Müller"), old.invite("ada")
    writer = old.server(*flags)
    old.command("revoke", "zoë  MÜLLER", writer.address).output()
    assert writer.stop() == 0

    options = {"join": new.server(*flags).address, "name": "laptop", "min_trainers": 1, "outbound_only": True}
    assert new.host(secret=welcome, **options).average([torch.ones(3)], timeout=60)["trainers"] == ("ada/laptop",)
    with raises_in_worker("AuthError"):
        new.host("another run", secret=revoked, **options).average([torch.ones(3)], timeout=60)
