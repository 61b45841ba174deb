"""What happens in the demo: two trainers start, a third joins late, and the leader is killed halfway."""

import math
from contextlib import closing

import torch

from averager_client.demo._display import Display
from averager_client.demo._messages import CaughtUp, Finished, Job, Listening, Outcome, Role, Stepped
from averager_client.demo._processes import TrainerProcesses
from averager_client.demo._text import Text

FOUNDER = Role("founder", torch.float32, "powersgd:4+fp16", batch_size=32)
PARTNER = Role("partner", torch.bfloat16, "powersgd:4+bf16", batch_size=4)  # most CPUs only emulate bf16
LATECOMER = Role("latecomer", torch.float32, "powersgd:4", batch_size=32)
ROLES = FOUNDER, PARTNER, LATECOMER


class StoryError(Exception):
    """The swarm is not as the story needs it."""


def play(text: Text, steps: int, display: Display) -> list[Outcome]:
    """Train to the end. Whether this returns or raises, every process is gone by then."""
    # In this order, because the display starts a thread, which a fork should not find.
    with closing(TrainerProcesses(ROLES, on_step=display.show_step)) as processes, display.progress:
        story = _Story(processes, display, text, steps)
        story.begin()
        story.join_late()
        story.kill_the_leader()
        return [story.outcome(role) for role in ROLES]


class _Story:
    def __init__(self, processes: TrainerProcesses, display: Display, text: Text, steps: int) -> None:
        self._processes, self._display, self._text, self._steps = processes, display, text, steps
        self._halfway = math.ceil(steps / 2)
        self._addresses: list[str] = []

    def begin(self) -> None:
        # The founder stops halfway and the others wait for it, so that no run is too short or too fast for the kill.
        self._start(FOUNDER, last_step=self._halfway)
        self._start(PARTNER, last_step=self._steps)

    def join_late(self) -> None:
        self._processes.wait_for(FOUNDER, Stepped, lambda report: report.step >= self._steps // 4)
        self._start(LATECOMER, last_step=self._steps)
        step = self._processes.wait_for(LATECOMER, CaughtUp).step
        self._display.announce(f"{LATECOMER.name} joined, and caught up to step {step}.")

    def kill_the_leader(self) -> None:
        leader = self._processes.wait_for(FOUNDER, Finished).leader
        if leader != FOUNDER.name:
            raise StoryError(f"expected {FOUNDER.name} to lead the swarm, found {leader or 'no leader'}")
        self._processes.kill(FOUNDER)
        self._display.show_death(FOUNDER)
        self._display.announce(f"{leader}, the leader, was killed with SIGKILL after step {self._halfway}.")
        successor = self._processes.wait_for(PARTNER, Stepped, lambda report: report.step > self._halfway).leader
        self._display.announce(f"{successor} leads now, and training goes on.")

    def outcome(self, role: Role) -> Outcome:
        finished = self._processes.wait_for(role, Finished)
        return Outcome(role, self._processes.wait_for(role, Stepped), finished, survived=role != FOUNDER)

    def _start(self, role: Role, last_step: int) -> None:
        self._processes.assign(Job(role, self._text, self._steps, last_step, join=tuple(self._addresses)))
        self._addresses.append(self._processes.wait_for(role, Listening).address)
