"""Adding a codec and an option to today's code makes a next release, which shares swarms with those before it."""

import shutil

import pytest

from benchmarks import releases
from tests.releases.processes import Code, WorkerError
from tests.releases.sides import Side, leader_of, peer_of
from tests.releases.test_rounds import check_round, tensors_of
from tests.support import wait_until

FP8_TOLERANCE = 0.1
FP8_FILE = """
import torch

from averager.compression.codecs.base import ScaledCodec


class Fp8(ScaledCodec):
    storage = torch.float8_e4m3fn
    largest_bits = 0x7E

    def scales_for(self, peaks):
        return peaks.div_(448)
"""
# The number stands for a new value of the proto's Dtype.
FP8_LINE = 'Format("fp8", 99, value_bytes=BLOCK, scale_bytes=4),'
OPTION_LINE = """
    top_speed: Annotated[float, parsed_by(parse_number, 0, 9)] = option("KNOTS", "How fast it may go.", default=0.0)
"""


def insert(path, addition, *, after):
    path.write_text(path.read_text("utf-8").replace(after, after + addition), "utf-8")


@pytest.fixture(scope="session")
def next_code(forks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("next-release")
    for package in releases.package_folders():
        shutil.copytree(package, folder / package.name)
    (folder / "averager/compression/codecs/fp8.py").write_text(FP8_FILE)
    insert(folder / "averager/wire/formats.py", FP8_LINE, after="_TABLE = [")
    insert(folder / "averager/config/settings.py", OPTION_LINE, after='"""What a standalone peer has besides."""')
    return Code("next", forks, folder)


@pytest.fixture
def newest(next_code, workers, tmp_path, sides):
    sides.append(Side(next_code, workers(next_code), tmp_path))
    return sides[-1]


@pytest.fixture(params=["old", "new"])
def older(request):
    return request.getfixturevalue(request.param)


def assert_refused(trainer, machine):
    with pytest.raises(WorkerError, match=f"PeerError: .*the feature 'codec fp8', which {machine}.* lacks"):
        trainer.average(tensors_of(0))


def test_one_file_and_one_line_make_a_codec(newest):
    server = newest.server()
    placements = [{"peer": server.address}, {"join": server.address}, {"join": server.address}]
    trainers = [newest.trainer(compression="fp8", min_trainers=3, **placement) for placement in placements]

    check_round(trainers, FP8_TOLERANCE)

    def sent_a_quarter():
        lines = trainers[0].status()["runs"]["default"]["trainers"]
        return all(0 < line["encoded_bytes"] < 0.26 * line["fp32_bytes"] for line in lines)

    wait_until(sent_a_quarter, "each has sent a quarter of what float32 takes")


def test_one_line_makes_a_flag_a_variable_and_a_config_key(newest, tmp_path):
    (config := tmp_path / "averager.toml").write_text("top_speed = 10")
    servers = {
        "--top-speed": newest.command("serve", "--top-speed", "10"),
        "AVERAGER_TOP_SPEED": newest.command("serve", AVERAGER_TOP_SPEED="10"),
        config: newest.command("serve", "--config", config),
    }
    for source, server in servers.items():
        assert server.wait() == 2
        assert f"{source}: top_speed must be a number from 0 to 9" in server.stderr
    assert "How fast it may go." in newest.command("serve", "--help", COLUMNS=200).output()


def test_a_newer_server_takes_the_lead_and_the_older_gets_no_share_of_the_new_codec(newest, older):
    first = older.server()
    veterans = [older.trainer("usual", peer=first.address) for _ in range(2)]
    second = newest.server("--join", first.address)

    def newer_one_leads():
        status = veterans[0].status()
        return status["leader"] and leader_of(status)["address"] == second.address

    wait_until(newer_one_leads, "the newer one leads")
    trainers = [newest.trainer(compression="fp8", join=first.address, min_trainers=3) for _ in range(3)]

    check_round(trainers, FP8_TOLERANCE)

    assert peer_of(veterans[0], trainers[0].status())["share"] == 0
    check_round(veterans)
    assert "Hanging up" not in first.stderr


def test_a_trainer_is_told_that_the_leader_lacks_its_codec(newest, older):
    server = older.server()
    assert_refused(newest.trainer(compression="fp8", join=server.address), f"peer '{older.code.name}-server'")
    check_round([newest.trainer("usual", join=server.address), older.trainer("usual", peer=server.address)])


def test_a_trainer_is_told_that_its_server_lacks_its_codec(newest, older):
    assert_refused(newest.trainer(compression="fp8", peer=older.server().address), f"peer '{older.code.name}-server'")


def test_a_trainer_is_told_that_a_fellow_lacks_its_codec(newest, older):
    trainer = newest.trainer(compression="fp8")
    fellow = older.trainer(join=trainer.address())
    assert_refused(trainer, f"trainer '{fellow.name()}'")
