"""Runs Python with mounts and a network of its own, which has only loopback."""

import subprocess
import sys

import pytest

from benchmarks import hosts
from tests.support import DEADLINE_SECONDS


def run_isolated(*arguments, setup="true", seconds=2 * DEADLINE_SECONDS):
    """Returns what it prints. `setup` is a shell command, whose mounts nobody else sees."""
    if not hosts.available():
        pytest.skip(hosts.available().reason)
    script = f'ip link set lo up && {setup} && exec "$@"'
    command = ["unshare", "--mount", "--net", "sh", "-c", script, "sh", sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    assert done.returncode == 0, done.stderr
    return done.stdout
