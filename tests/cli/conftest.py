import os
import subprocess
import sys

import pytest


@pytest.fixture
def launch():
    """Starts the `averager` command, with keywords as its extra variables. Whatever still runs is killed at the end."""
    processes = []

    def launch(*arguments, **variables):
        command, environment = [sys.executable, "-m", "averager", *arguments], {**os.environ, **variables}
        pipe = subprocess.PIPE
        processes.append(subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, encoding="utf-8"))
        return processes[-1]

    yield launch
    for process in processes:
        with process:
            process.kill()
