"""What people run, written as the manual has it. Each start of a program is a new process."""

import asyncio
import math
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from averager.cli.directing import Director
from averager.cli.run_commands import _go_back
from averager.cli.steering_commands import _steer
from averager.config.settings import ServeSettings
from averager.files import file_name_for
from averager.keeper import serving
from averager.store.records import SUFFIXES
from averager.wire import pb
from averager_client import Averager, AveragerError, ConfigError, NonFiniteError, PeerError, RoundTimeout
from averager_client._optim.pace import ByBatches, BySamples, EveryBatch
from tests.simulation.training.disk import Disk, DiskPath
from tests.simulation.training.replica import ChainOptimizer, ChainReplica

RUN = "default"
ENDED_BY_DIRECTIVE = "has been reset or rolled back"

_BATCH_SIZE = 4
_STATE_DIR = DiskPath("/state")
_STORE = _STATE_DIR / "runs" / file_name_for(RUN)


@dataclass
class Recipe:
    """What the trainers of a run have in common."""

    run: str = RUN
    optimizer: str | None = "every batch"  # or "target batch size", or "DiLoCo". Without one it calls `average`.
    compression: str = "fp32"
    min_trainers: int = 2
    patience_seconds: float = 3.0
    model_values: int = 4096
    is_seeded: bool = True  # so that all start from the same weights
    is_foldable: bool = True  # whether a keeper can apply its steps
    has_late_shapes: bool = False
    table_chance: float = 0.0  # that a batch changes each of the model's tables
    averages_loss: str | None = None  # on a second key: "after" each step, or "during" it
    loss_timeout_seconds: float | None = None
    last_step: float = math.inf


@dataclass(eq=False)
class Program:
    world: object
    machine: object
    options: dict  # of its connections
    process: object = None

    @property
    def is_running(self):
        return self.process is not None and self.process.is_alive

    def log(self, text):
        self.world.log(self.machine.name, text)


@dataclass(eq=False)
class Server(Program):
    """`averager serve`, on the machine where the organiser also gives commands."""

    is_keeper: bool = False
    node: object = None  # of its last start

    def __post_init__(self):
        self.disk = Disk(self._on_disk_change)

    @property
    def saved(self):
        return self.world.keeping.saved[self]

    def launch(self):
        self.disk.lose_power()
        self._stop, self.node = asyncio.Event(), None
        self.process.create_task(self._serve()).add_done_callback(self._on_done)

    def interrupt(self):
        self.process.call_soon(self._stop.set)

    def go_back(self, step=None):
        """`averager run rollback`, or without a step `averager run reset`. The task tells whether it succeeded."""
        self.log("RESETS THE RUN" if step is None else f"ROLLS THE RUN BACK TO STEP {step}")
        self.world.excuses.append(ENDED_BY_DIRECTIVE)
        command = self.process.create_task(self._command(step))
        command.add_done_callback(asyncio.Task.result)
        return command

    def steer(self, state):
        """`averager run pause` and its like. Returns once the command has."""
        self.log(f"SETS THE RUN TO BE {state.upper()}")
        command = self.process.create_task(_steer(Director(self.machine.address, authority=None), RUN, state, 0))
        self.world.expect("the command to end", command.done, within=5)
        command.result()

    async def _serve(self):
        settings = ServeSettings.of(name=self.machine.name, insecure=True, keep=[RUN] * self.is_keeper, **self.options)
        async with serving(settings.model_copy(update={"state_dir": _STATE_DIR})) as (peer, _):
            self.node = peer.driver.node
            await peer.run_until(self._stop)

    async def _command(self, step):
        try:
            await _go_back(Director(self.machine.address, authority=None), RUN, step)
        except (ConfigError, PeerError) as error:
            self.log(f"The command fails: {error}")
            return False
        return True

    def _on_disk_change(self):
        paths = [path for path in _STORE.iterdir() if path.suffix in SUFFIXES]
        self.world.keeping.on_disk_change(self, paths, self.node and self.node.directives.by_run.get(RUN))

    def _on_done(self, task):
        task.result()
        self.world.on_exit(self)


@dataclass(eq=False)
class Trainer(Program):
    recipe: Recipe = field(default_factory=Recipe)
    is_evaluator: bool = False
    overlaps: bool = False
    compute_seconds: float = 1.0
    timeout_seconds: float | None = None
    waits_when_alone: bool = False
    saves_until_step: float = 0
    checkpoint: dict | None = None
    steps_elsewhere: int = 0  # its next start brings a checkpoint of another origin, with so many
    bad_batches: int = 0  # how many of the next hold NaN
    pause_seconds: float = 0.0  # for an evaluation after the next step
    error: AveragerError | None = None  # that ended it
    has_left: bool = False  # ever, other than by being killed

    def launch(self):
        self.error = self._averager = self._optimizer = None
        self._calls = 0
        self.is_leaving = False
        self.thread = self.process.start_thread(self._main)

    def interrupt(self, error=KeyboardInterrupt):
        if self._averager and not self.is_leaving:
            self.is_leaving = True
            self.thread.interrupt(error)

    def drift(self):
        if self._optimizer:
            self._optimizer.work.will_drift = True

    def drop_timeout(self):
        self.timeout_seconds = None
        if self.is_running and self._averager:
            self._averager._trainer.timeout_seconds = math.inf

    @property
    def history(self):
        return self._optimizer.work.replica.history

    @property
    def step(self):
        return self.history.step if self._optimizer else self._calls

    def _main(self):
        recipe = self.recipe
        self._averager = Averager(
            recipe.run,
            name=self.machine.name,
            compression=recipe.compression,
            min_trainers=recipe.min_trainers,
            patience=recipe.patience_seconds,
            timeout=self.timeout_seconds,
            insecure=True,
            **self.options,
        )
        try:
            with suppress(KeyboardInterrupt, ScriptCrash), self._averager:
                try:
                    self._make_optimizer()
                    self._evaluate() if self.is_evaluator else self._train()
                finally:
                    self.is_leaving = self.has_left = True
        except AveragerError as error:
            self.error = error
            if ENDED_BY_DIRECTIVE in str(error):
                self.checkpoint = None  # as the error advises
            self.world.on_error(self, error)
        self.world.on_exit(self)

    def _make_optimizer(self):
        recipe = self.recipe
        if recipe.optimizer is None:
            return
        weights = "" if recipe.is_seeded else str(self.world.random.random())
        replica = ChainReplica(weights, recipe.model_values, has_late_shapes=recipe.has_late_shapes)
        target = 3 * _BATCH_SIZE * (recipe.optimizer == "target batch size")
        constants = pb.Training(target_batch_size=target, waits_when_alone=self.waits_when_alone)
        paces = {"every batch": EveryBatch(), "DiLoCo": ByBatches(recipe.patience_seconds)}
        pace, options = paces.get(recipe.optimizer, BySamples(target)), {"is_foldable": recipe.is_foldable}
        self._optimizer = ChainOptimizer(self._averager, replica, constants, pace, overlaps=self.overlaps, **options)
        self._optimizer.work.table_chance = recipe.table_chance
        if self.steps_elsewhere:
            replica.train_elsewhere(self.steps_elsewhere)
            self.checkpoint, self.steps_elsewhere = replica.snapshot(), 0
        if self.checkpoint:
            replica.restore(self.checkpoint)
            self.log(f"Resumes at step {self.step}")
            self._optimizer.start()

    def _evaluate(self):
        with self._averager.paused():
            while True:
                self._call(self._optimizer.sync)
                if self.step >= self.recipe.last_step:
                    return
                self.world.compute(self.compute_seconds)

    def _train(self):
        while self.step < self.recipe.last_step:
            self.world.compute(self.compute_seconds)
            is_bad, self.bad_batches = self.bad_batches > 0, max(self.bad_batches - 1, 0)
            before, loss = self.step, np.array([math.nan if is_bad else self.world.random.random()], np.float32)
            loss_options = {"key": "loss", "timeout": self.recipe.loss_timeout_seconds}
            future = None
            if self.recipe.averages_loss == "during":
                future = self._call(self._averager.average_async, loss, **loss_options)
            self._call(self._take_batch, is_bad)
            if future:
                self._call(future.result)
            elif self.recipe.averages_loss == "after" and self.step != before:
                self._call(self._averager.average, loss, **loss_options)
            if self._optimizer and self.step <= self.saves_until_step:
                self.checkpoint = self._optimizer.work.replica.snapshot()
            if self.pause_seconds:
                self._pause()

    def _take_batch(self, is_bad):
        if self._optimizer:
            self._optimizer.step(_BATCH_SIZE, is_dropped=is_bad)
            return
        gradient = np.full((16, 16), self.world.random.random(), np.float32)
        result = self._averager.average(gradient, weight=0 if is_bad else _BATCH_SIZE)
        self._calls += 1
        self.world.invariants.on_mean(self.machine, result.round, gradient.tobytes())
        self.world.on_return(self, [result.round], f"Received round {result.round} of {', '.join(result.trainers)}")

    def _pause(self):
        seconds, self.pause_seconds = self.pause_seconds, 0.0
        with self._averager.paused():
            self.world.compute(seconds)
        if self._optimizer:
            self._call(self._optimizer.sync)

    def _call(self, function, *arguments, **options):
        """Goes on after the errors that a careful script expects of such a call."""
        is_of_optimizer = self._optimizer and function in (self._take_batch, self._optimizer.sync)
        expected = RoundTimeout if is_of_optimizer else (RoundTimeout, NonFiniteError, ConfigError, PeerError)
        try:
            result = function(*arguments, **options)
        except expected as error:
            self.world.on_error(self, error)
            return None
        if is_of_optimizer:
            work = self._optimizer.work
            held, work.held = work.held, []
            self.world.on_return(self, held, f"Is at step {self.step}, {self.history.id.hex()[:6]}")
        return result


class ScriptCrash(Exception):
    """A bug in the user's own code."""
