import contextlib
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from typer.testing import CliRunner

from averager_client.demo import __main__ as command
from averager_client.demo._messages import CaughtUp, Finished, Outcome, Stepped
from averager_client.demo._story import LATECOMER, NEWCOMERS, PARTNER, ROLES, StoryError, require_same_replica
from averager_client.demo._text import python_reference, read_text

PROSE = "Déjà vu: the naïve café owner said it all again.\n" * 40


@contextlib.contextmanager
def running_demo(temporary_folder, *arguments):
    environment = os.environ | {"TMPDIR": str(temporary_folder)}
    argv = [sys.executable, "-m", "averager_client.demo", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, env=environment, text=True, start_new_session=True, **pipes) as demo:
        try:
            yield demo
        finally:
            demo.kill()


def workers_of(demo):
    assert any("step 1/" in line for line in demo.stdout), demo.stderr.read()
    children = psutil.Process(demo.pid).children()
    workers = [child for child in children if "resource_tracker" not in " ".join(child.cmdline())]
    assert len(workers) == len(ROLES) + 1  # and the keeper
    return workers


def keepers_folders(temporary_folder):
    return list(temporary_folder.glob("averager-demo-*"))


def find(pattern, output):
    match = re.search(pattern, output, re.MULTILINE)
    assert match, output
    return match


def test_a_short_run_learns_through_a_late_join_the_leaders_death_and_every_trainers(tmp_path):
    path = tmp_path / "text"
    path.write_bytes(python_reference().training[:50_000])  # a short held-out part is quick to evaluate

    with running_demo(tmp_path, "--steps", "40", "--data", str(path)) as demo:
        output, errors = demo.communicate()

    assert (demo.returncode, errors) == (0, "")
    assert "\x1b" not in output
    joined = find(r"latecomer joined, and caught up to step (\d+)", output)
    killed = find(r"founder, the leader, was killed with SIGKILL after step 20", output)
    succeeded = find(r"(partner|latecomer) leads now", output)
    all_killed = find(r"Every trainer was killed with SIGKILL after step 30", output)
    resumed = find(r"newcomers with other weights got step 30 from the keeper", output)
    assert 10 <= int(joined[1]) <= 20
    assert joined.start() < killed.start() < succeeded.start() < all_killed.start() < resumed.start()

    before, after = {}, {}
    for name in (role.name for role in ROLES):
        before[name], after[name] = map(float, find(rf"^{name} +([\d.]+) +([\d.]+) ", output).groups())
    assert len({before["founder"], before["newcomer-1"], before["newcomer-2"]}) == 3
    assert min(before.values()) > 5 > after["founder"] > after["partner"] > after["newcomer-1"]
    assert 0 < float(find(r"([\d.]+)% of the", output)[1]) < 15
    assert "The surviving replicas match" in output
    assert not keepers_folders(tmp_path)


def test_ctrl_c_ends_every_process_quietly(tmp_path):
    with running_demo(tmp_path, "--steps", "100000") as demo:
        workers = workers_of(demo)
        assert keepers_folders(tmp_path)
        for process in (*workers, demo):  # as a terminal does
            process.send_signal(signal.SIGINT)
        _, errors = demo.communicate()

    assert (demo.returncode, errors) == (130, "")
    assert not any(worker.is_running() for worker in workers)
    assert not keepers_folders(tmp_path)


def test_a_crashed_process_ends_the_others(tmp_path):
    with running_demo(tmp_path, "--steps", "100000") as demo:
        workers = workers_of(demo)
        workers[-1].kill()
        _, errors = demo.communicate()

    assert demo.returncode == 2
    assert re.search(r"\w+ died with exit code -9", errors)
    assert not any(worker.is_running() for worker in workers)
    assert not keepers_folders(tmp_path)


def test_no_process_outlives_a_demo_that_is_killed(tmp_path):
    with running_demo(tmp_path, "--steps", "100000") as demo:
        workers = workers_of(demo)
        demo.kill()
        try:
            demo.communicate(timeout=30)  # its workers hold its pipes open for as long as they live
        except subprocess.TimeoutExpired:
            for worker in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
            raise


def test_replicas_that_differ_fail_the_demo(monkeypatch):
    last_step = Stepped(step=2, loss=2.0, bytes_sent=10, fp32_bytes=100, leader=None)
    outcomes = [
        Outcome(role, last_step, Finished(5.0, 2.0, digest, leader=None), survived=role in NEWCOMERS)
        for role, digest in zip(ROLES, "aaaab", strict=True)
    ]
    monkeypatch.setattr(command, "play", lambda *_: outcomes)

    result = CliRunner().invoke(command.app)

    assert result.exit_code == 1
    assert "The surviving replicas differ" in result.output


@pytest.mark.parametrize(
    ("start", "latecomers_digest", "complaint"),
    [
        (CaughtUp(29, "a"), "a", "from step 30, found step 29"),
        (CaughtUp(30, "b"), "a", "other weights than partner"),
        (CaughtUp(30, "a"), "b", "other weights than latecomer"),
    ],
)
def test_a_newcomer_must_get_what_each_dead_trainer_had(start, latecomers_digest, complaint):
    ends = {PARTNER: Finished(5.0, 2.0, "a", None), LATECOMER: Finished(5.0, 2.0, latecomers_digest, None)}

    with pytest.raises(StoryError, match=complaint):
        require_same_replica({NEWCOMERS[0]: start}, ends, step=30)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        ("".encode("utf-16"), "is empty"),
        (b"To be, or not", "too short, at 13 bytes"),
    ],
)
def test_a_useless_file_is_refused_by_name(tmp_path, content, complaint):
    path = tmp_path / "[my] text.txt"
    if content is not None:
        path.write_bytes(content)

    result = CliRunner().invoke(command.app, ["--data", str(path)])

    assert result.exit_code == 2
    assert str(path) in result.output
    assert complaint in result.output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_with_a_byte_order_mark_reads_as_plain_utf8(tmp_path, encoding):
    path = tmp_path / "text"
    path.write_bytes(("\N{BYTE ORDER MARK}" + PROSE).encode(encoding))

    text = read_text(path)

    assert text.training + text.held_out == PROSE.encode()


def test_text_in_a_legacy_encoding_loses_nothing(tmp_path):
    path = tmp_path / "text"
    path.write_bytes(PROSE.encode("cp1252"))

    text = read_text(path)

    assert text.training + text.held_out == path.read_bytes()


def test_no_held_out_paragraph_is_trained_on():
    text = python_reference()
    _cut_in_two, *held_out = text.held_out.split(b"\n\n")

    assert len(held_out) > 100
    assert set(held_out).isdisjoint(text.training.split(b"\n\n"))
