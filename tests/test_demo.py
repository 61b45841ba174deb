import contextlib
import re
import signal
import subprocess
import sys

import psutil
import pytest
from typer.testing import CliRunner

from averager_client.demo import __main__ as command
from averager_client.demo._text import python_reference, read_text
from averager_client.demo._trainer import CODECS, Finished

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
    trainers = [child for child in children if "--multiprocessing-fork" in child.cmdline()]
    assert len(trainers) == len(CODECS)
    return trainers


def test_a_short_run_learns_sends_less_and_ends_with_equal_replicas():
    with running_demo("--steps", "30") as demo:
        output, errors = demo.communicate()

    assert (demo.returncode, errors) == (0, "")
    assert "The replicas match" in output
    assert "\x1b" not in output
    for codec in CODECS:
        before, after = re.search(rf"^{codec} +([\d.]+) +([\d.]+) ", output, re.MULTILINE).groups()
        assert float(before) > 5 > 3.5 > float(after)
    # Uploads take 2, 2 and 1 bytes a value and the mean takes 2: 44% to 50%, by how shares fall, plus scales.
    assert 43 <= int(re.search(r"(\d+)% of the", output)[1]) <= 52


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
    assert re.search(r"the \w+ trainer died with exit code -9", errors)
    assert not any(trainer.is_running() for trainer in trainers)


def test_replicas_that_differ_fail_the_demo(monkeypatch):
    ends = [Finished(codec, 5.0, 2.0, 100, 10, digest) for codec, digest in zip(CODECS, "aab", strict=True)]
    monkeypatch.setattr(command, "run_trainers", lambda *_: ends)

    result = CliRunner().invoke(command.app)

    assert result.exit_code == 1
    assert "The replicas differ" in result.output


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
