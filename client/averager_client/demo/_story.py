"""What happens in the demo.

Two trainers start, and a third joins late. The leader is killed halfway. Then a keeper joins, the other trainers are
killed too, and two newcomers finish the run.
"""

from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from averager_client.demo._display import Display
from averager_client.demo._messages import (
    KEEPER,
    CaughtUp,
    Finished,
    KeeperJob,
    Listening,
    Outcome,
    Role,
    Saved,
    Stepped,
    TrainerJob,
)
from averager_client.demo._processes import Processes
from averager_client.demo._text import Text

FOUNDER = Role("founder", torch.float32, "powersgd:4+fp16", batch_size=32)
PARTNER = Role("partner", torch.bfloat16, "powersgd:4+bf16", batch_size=4)  # most CPUs only emulate bf16
LATECOMER = Role("latecomer", torch.float32, "powersgd:4", batch_size=32)
VETERANS = PARTNER, LATECOMER
NEWCOMERS = tuple(Role(f"newcomer-{n}", torch.float32, "powersgd:4", batch_size=16, weights_seed=n) for n in (1, 2))
ROLES = FOUNDER, *VETERANS, *NEWCOMERS

MIN_STEPS = 3  # one before the leader's death, one after it, and one for the newcomers


class StoryError(Exception):
    """The swarm is not as the story needs it."""


def play(text: Text, steps: int, display: Display) -> list[Outcome]:
    """Train to the end. Whether this returns or raises, every process and the keeper's folder are gone by then."""
    with (
        TemporaryDirectory(prefix="averager-demo-") as folder,
        closing(Processes([KEEPER, *(role.name for role in ROLES)], on_step=display.show_step)) as processes,
        display.progress,  # last, because it starts a thread, which a fork should not find
    ):
        story = _Story(processes, display, text, steps)
        story.begin()
        story.join_late()
        story.kill_the_leader()
        story.start_a_keeper(Path(folder))
        story.kill_every_trainer()
        story.go_on_with_newcomers()
        return [story.outcome(role) for role in ROLES]


class _Story:
    def __init__(self, processes: Processes, display: Display, text: Text, steps: int) -> None:
        self._processes, self._display, self._text, self._steps = processes, display, text, steps
        # Trainers stop at the step after which they are killed, so that no run is too short or too fast for that.
        self._founders_last_step, self._veterans_last_step = steps // 2, 3 * steps // 4
        self._addresses: dict[str, str] = {}  # of the living

    def begin(self) -> None:
        self._start(FOUNDER, self._founders_last_step)
        self._start(PARTNER, self._veterans_last_step)

    def join_late(self) -> None:
        self._processes.wait_for(FOUNDER.name, Stepped, lambda report: report.step >= self._steps // 4)
        self._start(LATECOMER, self._veterans_last_step)
        step = self._processes.wait_for(LATECOMER.name, CaughtUp).step
        self._display.announce(f"{LATECOMER.name} joined, and caught up to step {step}.")

    def kill_the_leader(self) -> None:
        leader, step = self._processes.wait_for(FOUNDER.name, Finished).leader, self._founders_last_step
        if leader != FOUNDER.name:
            raise StoryError(f"expected {FOUNDER.name} to lead the swarm, found {leader or 'no leader'}")
        self._kill(FOUNDER)
        self._display.announce(f"{leader}, the leader, was killed with SIGKILL after step {step}.")
        successor = self._processes.wait_for(PARTNER.name, Stepped, lambda report: report.step > step).leader
        self._display.announce(f"{successor} leads now, and training goes on.")

    def start_a_keeper(self, folder: Path) -> None:
        """No earlier, or it would have succeeded the founder, and the demo shows that a trainer can."""
        self._assign(KEEPER, KeeperJob(folder, self._veterans_last_step, join=tuple(self._addresses.values())))
        self._display.announce("A keeper joined. It holds the run on disk, and has none of the model's code.")

    def kill_every_trainer(self) -> None:
        step = self._processes.wait_for(KEEPER, Saved).step
        for role in VETERANS:
            self._processes.wait_for(role.name, Finished)
        for role in VETERANS:
            self._kill(role)
        self._display.announce(f"Every trainer was killed with SIGKILL after step {step}. Only the keeper is left.")

    def go_on_with_newcomers(self) -> None:
        for role in NEWCOMERS:
            self._start(role, self._steps)
        step = self._veterans_last_step
        require_same_replica(
            {role: self._processes.wait_for(role.name, CaughtUp) for role in NEWCOMERS},
            {role: self._processes.wait_for(role.name, Finished) for role in VETERANS},
            step,
        )
        self._display.announce(f"Two newcomers with other weights got step {step} from the keeper, bit for bit.")

    def outcome(self, role: Role) -> Outcome:
        finished = self._processes.wait_for(role.name, Finished)
        return Outcome(role, self._processes.wait_for(role.name, Stepped), finished, survived=role in NEWCOMERS)

    def _start(self, role: Role, last_step: int) -> None:
        join = tuple(self._addresses.values())
        self._assign(role.name, TrainerJob(role, self._text, self._steps, last_step, join))

    def _assign(self, name: str, job: TrainerJob | KeeperJob) -> None:
        self._processes.assign(name, job)
        self._addresses[name] = self._processes.wait_for(name, Listening).address

    def _kill(self, role: Role) -> None:
        self._processes.kill(role.name)
        del self._addresses[role.name]
        self._display.show_death(role.name)


def require_same_replica(newcomers: dict[Role, CaughtUp], veterans: dict[Role, Finished], step: int) -> None:
    for newcomer, start in newcomers.items():
        if start.step != step:
            raise StoryError(f"expected {newcomer.name} to go on from step {step}, found step {start.step}")
        for veteran, end in veterans.items():
            if start.weights_digest != end.weights_digest:
                raise StoryError(f"{newcomer.name} got other weights than {veteran.name} had at step {step}")
