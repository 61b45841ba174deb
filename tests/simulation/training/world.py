"""Machines that run whole programs, and the faults that only those can suffer.

Its moments, for `at_next`, are the name of a gRPC method being called, the kind of a message being sent in `Follow` or
`Contribute`, "between phases", and "disk" for a change that a keeper is about to make there.
"""

import logging
import traceback
from contextlib import ExitStack

from averager.errors import NoWeight
from averager_client import NonFiniteError, RoundTimeout, RunEnded
from tests.simulation.environment import Environment
from tests.simulation.network import ignore
from tests.simulation.training.invariants import Invariants
from tests.simulation.training.keeping_invariants import KeepingInvariants
from tests.simulation.training.patches import simulating
from tests.simulation.training.process import Process, Thread, current_process
from tests.simulation.training.programs import Server, Trainer

_KEEPALIVE_SECONDS = 30.0  # until gRPC gives up on a connection that carries nothing


class TrainingWorld(Environment):
    """It runs only inside its `with` block."""

    def __init__(self, seed=0, *, traces_messages=False):
        super().__init__(seed, traces_messages=traces_messages)
        self.invariants = Invariants(self.clock)
        self.keeping = KeepingInvariants(self.invariants)
        self.programs = {}  # by machine
        self.excuses = []  # parts of the messages of errors that the story may cause
        self.after_exit = self.after_return = ignore
        self.last_plan = None
        self._processes = []
        self._cleanup = ExitStack()

    def __enter__(self):
        self._cleanup.enter_context(simulating(self))
        self._cleanup.callback(self._dispose)
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    # Building.

    def add_server(self, name, *, join=(), is_keeper=False, **link):
        machine = self.add_machine(name, **link)
        options = {"listen": machine.address, "join": _addresses(join)}
        self.programs[machine] = Server(self, machine, options, is_keeper=is_keeper)
        return self.programs[machine]

    def add_trainer(self, name, recipe, *, join=(), server=None, outbound_only=False, link=None, **habits):
        machine = self.add_machine(name, **link or {})
        own = {"outbound_only": True} if outbound_only else {"listen": machine.address}
        options = {"peer": server.machine.address} if server else own | {"join": _addresses(join)}
        self.programs[machine] = Trainer(self, machine, options, recipe=recipe, **habits)
        return self.programs[machine]

    def start(self, program):
        if not program.is_running:
            program.log("STARTS")
            program.process = Process(self, program.machine)
            self._processes.append(program.process)
            program.launch()

    @property
    def trainers(self):
        return [program for program in self.programs.values() if isinstance(program, Trainer)]

    @property
    def keepers(self):
        return [program for program in self.programs.values() if isinstance(program, Server) and program.is_keeper]

    # Faults.

    def kill(self, program):
        if program.is_running:
            program.log("IS KILLED")
            program.process.is_alive, program.machine.accept = False, None
            for socket in list(program.machine.sockets):
                socket.die()
            program.machine.thaw()

    def interrupt(self, program, *error):
        if program.is_running:
            program.log("CRASHES" if error else "IS INTERRUPTED")
            program.interrupt(*error)

    def stall(self, trainer):
        """Its training loop stands still, while its peer and its heartbeats go on."""
        if trainer.is_running:
            trainer.log("STALLS")
            trainer.thread.is_stalled = True

    def resume(self, trainer):
        if trainer.is_running and trainer.thread.is_stalled:
            trainer.log("GOES ON")
            trainer.thread.resume()

    def move(self, machine):
        """It can still dial, but its connections and its old address lead nowhere."""
        self.log(machine.name, "GETS ANOTHER IP ADDRESS")
        machine.dialable = False
        for socket in machine.sockets:
            socket.strand()
            self.clock.after(_KEEPALIVE_SECONDS, socket.reset)

    # For programs.

    def compute(self, seconds):
        Thread.current().sleep(seconds * self.random.uniform(0.9, 1.1))

    def on_return(self, trainer, ids, text):
        trainer.log(text)
        self.invariants.on_return(trainer.machine, ids)
        self.after_return(trainer)

    def on_error(self, trainer, error):
        trainer.log(f"Gets {type(error).__name__}: {error}")
        if isinstance(error, RunEnded):
            has_been_left = any(other.has_left for other in self.trainers if other is not trainer)
            is_justified = has_been_left and not trainer.waits_when_alone
        else:
            is_justified = isinstance(error, RoundTimeout | NonFiniteError | NoWeight)
        if not (is_justified or self._is_excused(str(error))):
            self.invariants.fail(f"{trainer.machine.name} got {type(error).__name__} without need: {error}")

    def on_exit(self, program):
        program.log("HAS EXITED")
        program.process.call_soon(self._close_sockets, program)

    def on_log(self, level, message, arguments, exc_info=None, **_):
        process, text = current_process(), message % arguments if arguments else message
        if not process.is_alive:
            return
        self.log(process.machine.name, text)
        if level == logging.WARNING:
            self.keeping.on_warning(text)
        if level >= logging.ERROR and not self._is_excused(repr(exc_info)):
            self.invariants.fail(f"on {process.machine.name}: {text}\n{''.join(traceback.format_exception(exc_info))}")

    # For leaders and members.

    def on_plan(self, attempts, plan, *_):
        self.last_plan = plan
        if plan.HasField("step"):
            roster = attempts._roster
            self.keeping.on_plan(plan, self._keepers_in(roster), roster._directives.by_run.get(plan.run))

    def on_verdict(self, attempts, _, verdict):
        self.keeping.on_verdict(verdict, self._keepers_in(attempts._roster))

    def on_commit(self, _, plan):
        if plan.HasField("step"):
            self.keeping.on_commit(plan)

    # Looking.

    def expect_step(self, trainers, *, within):
        """They must come through one new step together."""
        machines, has_happened = {trainer.machine for trainer in trainers}, []
        self.invariants.expect_progress()
        self.after_return = lambda _: self.invariants.have_stepped_together(machines) and has_happened.append(True)
        names = ", ".join(trainer.machine.name for trainer in trainers)
        self.expect(f"a step that {names} all reach", has_happened.__len__, within=within)
        self.after_return = ignore

    def expect_keepers_to_follow(self, *, within):
        """Each must save a step since the last `expect_step`, unless another one keeps the run from another origin."""

        def have_followed():
            origins = {keeper.saved.origin for keeper in self.keepers if self.invariants.is_fresh(keeper.saved)}
            others = [keeper.saved for keeper in self.keepers if not self.invariants.is_fresh(keeper.saved)]
            return not others or (origins and all(saved.step and saved.origin not in origins for saved in others))

        self.expect("every keeper to reach the head", have_followed, within=within)

    def _keepers_in(self, roster):
        return [keeper for keeper in self.keepers if keeper.node and keeper.node.peers.me.id in roster.followers]

    def _is_excused(self, text):
        return any(excuse in text for excuse in self.excuses)

    def _close_sockets(self, program):
        program.process.is_alive, program.machine.accept = False, None
        for socket in list(program.machine.sockets):
            socket.close()
        self.after_exit(program)

    def _dispose(self):
        for process in self._processes:
            process.dispose()


def _addresses(names):
    return [f"{name}:7700" for name in names]
