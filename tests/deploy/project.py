"""deploy/compose.yaml as a project of its own, which leaves the user's swarm and image alone."""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

COMPOSE_FILE = Path(__file__).parents[2] / "deploy" / "compose.yaml"
COMMAND_SECONDS = 1800  # a build may download torch

_REPORT = re.compile(r"^(\S+) +\| step (\d+)  trainers (\d+)  loss (\S+)  weights (\w+)$", re.MULTILINE)
_START = re.compile(r"^(\S+) +\| starting at step (\d+)  loss (\S+)$", re.MULTILINE)


class Failure(Exception):
    """The swarm did not do what it should."""


@dataclass(frozen=True)
class Report:
    """A line that train.py printed."""

    container: str
    step: int
    trainers: int
    loss: float
    weights: str


@dataclass(frozen=True)
class Start:
    """What train.py had once it had caught up, before a step of its own."""

    container: str
    step: int
    loss: float


class Project:
    def __init__(self) -> None:
        self.name = f"averager-test-{os.getpid()}"
        self.environment = {**os.environ, "IMAGE": self.name, "DASHBOARD_PORT": "0", "REPORT_EVERY": "5"}
        self.environment.pop("AVERAGER_SECRET", None)

    def docker(self, *arguments: str, stdin: str = "") -> str:
        command = ["docker", *arguments]
        done = subprocess.run(
            command, input=stdin, env=self.environment, capture_output=True, text=True, timeout=COMMAND_SECONDS
        )
        if done.returncode:
            raise Failure(f"`{' '.join(command)}` exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout

    def compose(self, *arguments: str, stdin: str = "") -> str:
        return self.docker("compose", "--file", str(COMPOSE_FILE), "--project-name", self.name, *arguments, stdin=stdin)

    def services(self) -> dict[str, Any]:
        return json.loads(self.compose("config", "--format", "json"))["services"]

    def container(self, service: str) -> str:
        return self.compose("ps", "--all", "--quiet", service).strip()

    def status(self, peer: str) -> dict[str, Any]:
        return json.loads(self.compose("exec", "-T", peer, "averager", "status", "localhost", "--json"))

    def logs(self, *services: str, tail: int | str = "all") -> str:
        return self.compose("logs", "--no-color", "--tail", str(tail), *services)

    def reports(self, services: list[str]) -> list[Report]:
        """The recent ones."""
        lines = _REPORT.findall(self.logs(*services, tail=100))
        return [Report(name, int(step), int(count), float(loss), weights) for name, step, count, loss, weights in lines]

    def starts(self, services: list[str]) -> list[Start]:
        return [Start(name, int(step), float(loss)) for name, step, loss in _START.findall(self.logs(*services))]


@contextmanager
def temporary_project() -> Iterator[Project]:
    project = Project()
    try:
        yield project
    except Exception:
        print(project.compose("ps", "--all"), project.logs(tail=30), sep="\n", flush=True)
        raise
    finally:
        project.compose("down", "--volumes", "--remove-orphans", "--rmi", "all", "--timeout", "1")
