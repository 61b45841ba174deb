import contextlib
import re
import signal
import subprocess
import sys

import psutil
import pytest
from typer.testing import CliRunner

from averager_client.demo import __main__ as command
from averager_client.demo._messages import Finished, Outcome, Stepped
from averager_client.demo._story import FOUNDER, LATECOMER, PARTNER, ROLES
from averager_client.demo._text import python_reference, read_text

PROSE = "Déjà vu: the naïve café owner said it all again.\n" * 40


@contextlib.contextmanager
def running_demo(*arguments):
    argv = [sys.executable, "-m", "averager_client.demo", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, text=True, start_new_session=True, **pipes) as demo:
        try:
            yield demo
        finally:
            demo.kill()


def trainers_at_work(demo):
    assert any("step 1/" in line for line in demo.stdout), demo.stderr.read()
    children = psutil.Process(demo.pid).children()
    trainers = [child for child in children if "resource_tracker" not in " ".join(child.cmdline())]
    assert len(trainers) == len(ROLES)
    return trainers


def find(pattern, output):
    match = re.search(pattern, output, re.MULTILINE)
    assert match, output
    return match


def test_a_short_run_learns_through_a_late_join_and_the_leaders_death(tmp_path):
    path = tmp_path / "text"
    path.write_bytes(python_reference().training[:50_000])  # a short held-out part is quick to evaluate

    with running_demo("--steps", "40", "--data", str(path)) as demo:
        output, errors = demo.communicate()

    assert (demo.returncode, errors) == (0, "")
    assert "\x1b" not in output
    joined = find(r"latecomer joined, and caught up to step (\d+)", output)
    killed = find(r"founder, the leader, was killed with SIGKILL after step 20", output)
    succeeded = find(r"(partner|latecomer) leads now", output)
    assert 10 <= int(joined[1]) <= 20
    assert joined.start() < killed.start() < succeeded.start()

    before, halfway = map(float, find(r"^founder +([\d.]+) +([\d.]+) ", output).groups())
    for survivor in PARTNER, LATECOMER:
        after = float(find(rf"^{survivor.name} +[\d.]+ +([\d.]+) ", output)[1])
        assert before > 5 > halfway > after
    assert 0 < float(find(r"([\d.]+)% of the", output)[1]) < 15
    assert "The surviving replicas match" in output


def test_ctrl_c_ends_every_trainer_quietly():
    with running_demo("--steps", "100000") as demo:
        trainers = trainers_at_work(demo)
        for process in (*trainers, demo):  # as a terminal does
            process.send_signal(signal.SIGINT)
        _, errors = demo.communicate()

    assert (demo.returncode, errors) == (130, "")
    assert not any(trainer.is_running() for trainer in trainers)


def test_a_crashed_trainer_ends_the_others():
    with running_demo("--steps", "100000") as demo:
        trainers = trainers_at_work(demo)
        trainers[-1].kill()
        _, errors = demo.communicate()

    assert demo.returncode == 2
    assert re.search(r"\w+ died with exit code -9", errors)
    assert not any(trainer.is_running() for trainer in trainers)


def test_trainers_do_not_outlive_a_demo_that_is_killed():
    with running_demo("--steps", "100000") as demo:
        trainers = trainers_at_work(demo)
        demo.kill()
        try:
            demo.communicate(timeout=30)  # the trainers hold its pipes open for as long as they live
        except subprocess.TimeoutExpired:
            for trainer in trainers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    trainer.kill()
            raise


def test_replicas_that_differ_fail_the_demo(monkeypatch):
    last_step = Stepped(step=2, loss=2.0, bytes_sent=10, fp32_bytes=100, leader=None)
    outcomes = [
        Outcome(role, last_step, Finished(5.0, 2.0, digest, leader=None), survived=role != FOUNDER)
        for role, digest in zip(ROLES, "aab", strict=True)
    ]
    monkeypatch.setattr(command, "play", lambda *_: outcomes)

    result = CliRunner().invoke(command.app)

    assert result.exit_code == 1
    assert "The surviving replicas differ" in result.output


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
