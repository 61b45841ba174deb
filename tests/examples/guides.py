"""Goes through both guides, and runs each of their commands as it is written. It needs a network of its own."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

from tests.support import wait_until

ROOT = Path(__file__).parents[2]


def blocks_of(guide):
    return re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs" / guide).read_text(), re.MULTILINE | re.DOTALL)


class Person:
    """Each block gets a new terminal, with the variables that the earlier ones have exported."""

    def __init__(self, folder, stack):
        self.folder, self._stack, self._exports = folder, stack, []
        folder.mkdir()
        (folder / "examples").symlink_to(ROOT / "examples")

    def start(self, block):
        script = "\n".join(["set -e", *self._exports, block])
        self._exports += re.findall(r"^export .*", block, re.MULTILINE)
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "OMP_NUM_THREADS": "1",
        }
        options = {"cwd": self.folder, "env": environment, "stdout": subprocess.PIPE, "text": True}
        process = self._stack.enter_context(subprocess.Popen(["bash", "-c", script], process_group=0, **options))
        self._stack.callback(_kill_group, process)
        return process

    def run(self, block):
        return output_of(self.start(block))


def output_of(process):
    output, _ = process.communicate()
    print(output, flush=True)
    assert process.returncode == 0, process.args
    return output


def _kill_group(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)


def the_run():
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open("http://127.0.0.1:7780/status.json") as page:
        return json.load(page)["runs"]["manual"]


def walk(folder, stack):
    make_secret, serve, invite, make_text, watch, steer, take = blocks_of("organising.md")
    train, look = blocks_of("joining.md")
    organiser, ada, bob = (Person(folder / name, stack) for name in ("organiser", "ada", "bob"))

    organiser.run(make_secret)
    server = organiser.start(serve)
    assert any(line.startswith("Dashboard:") for line in server.stdout)
    organiser.run(invite)
    organiser.run(make_text)
    for volunteer in ada, bob:  # the guide calls the file ada.invite
        (organiser.folder / f"{volunteer.folder.name}.invite").rename(volunteer.folder / "ada.invite")
        shutil.copy(organiser.folder / "manual.txt", volunteer.folder)
    scripts = [ada.start(train), bob.start(train)]
    assert any(line.startswith("step 16:") for line in scripts[0].stdout)

    assert re.search(r"Learning +loss \d.*Moving +step \d+.*On disk +step \d+", organiser.run(watch), re.DOTALL)
    assert re.search(r"Credits:.*\nada +[\d,]+ .*Wrote step", ada.run(look), re.DOTALL)

    assert "is running at step 10, with its learning rate multiplied by 0.5" in organiser.run(steer)
    wait_until(lambda: (run := the_run())["lr_scale"] == 0.5 and run["state"] == "running" and run["step"] > 14)

    last = re.search(r"is stopped at step (\d+).*Wrote step \1 .*A function is ", organiser.run(take), re.DOTALL)[1]
    for script in scripts:
        assert output_of(script).endswith(f"stopped by its organiser at step {last}.\n")
    wait_until(lambda: not the_run()["trainers"])
    first, *_, latest = the_run()["curves"]["loss"]["means"]
    assert latest < 0.6 * first
    assert the_run()["credits"].keys() == {"ada", "bob"}


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        signal.signal(signal.SIGALRM, signal.default_int_handler)  # so that a hang still ends its processes
        signal.alarm(500)
        walk(Path(sys.argv[1]), stack)
