"""Faults at random."""

from tests.simulation.training.programs import RUN, ScriptCrash, Trainer

_MOMENTS_OF_A_ROUND = ["plan", "forecast", "Reduce", "verdict", "between phases", "Contribute", "committed", "Publish"]
_MOMENTS_OF_RECOVERY = ["hello", "roster", "refusal", "Take", "Give", "NextWish", "Attach"]


class Storm:
    """A few faults, close enough to overlap. Many wait for a delicate moment, and strike whoever reaches it."""

    most_faults, moments_of_a_round = 3, _MOMENTS_OF_A_ROUND

    def __init__(self, world, random):
        self._world, self._random = world, random
        self._is_over = False

    def blow(self):
        world, random = self._world, self._random
        world.run(random.choice([0.2, 1, 2.5, 5, 6.5]))  # head starts begin with the third round
        for _ in range(random.randint(1, self.most_faults)):
            moments = random.sample(random.choice([self.moments_of_a_round] * 2 + [_MOMENTS_OF_RECOVERY]), 2)
            self._strike(world.run_to(moments, within=random.choice([0, 1, 2])) or random.choice(world.machines))
        world.run(random.choice([0.3, 2, 2, 7]))
        self._is_over = True

    def _strike(self, at_hand):
        world, random = self._world, self._random
        victim = world.programs[random.choice([at_hand, at_hand, random.choice(world.machines)])]
        self._later(random.choice([0, 0, 0.02]), random.choice(self._faults_for(victim)), victim)
        if random.random() < 0.4 and not self._is_over:
            world.at_next(random.choice(_MOMENTS_OF_RECOVERY), self._strike)

    def _faults_for(self, victim):
        faults = [self._kill, self._kill, self._interrupt, self._freeze, self._cut, self._cut, self._reset, self._reset]
        faults += [self._lag, self._restart_trainers, self._spoil_batches]
        if isinstance(victim, Trainer) and victim.machine is not self._world.machines[0]:
            faults.append(self._move)
        if isinstance(victim, Trainer):
            faults += [self._stall, self._pause, self._drift, self._crash]
        return faults

    def _kill(self, program):
        self._world.kill(program)
        self._later(self._duration(), self._world.start, program)

    def _interrupt(self, program, *error):
        self._world.interrupt(program, *error)
        self._later(self._duration(), self._world.start, program)

    def _crash(self, trainer):
        self._interrupt(trainer, ScriptCrash)

    def _restart_trainers(self, _):
        for trainer in self._world.trainers:
            if not trainer.is_evaluator:
                self._kill(trainer)

    def _freeze(self, program):
        if program.is_running:
            self._world.freeze(program.machine)
            self._later(self._duration(), self._world.thaw, program.machine)

    def _stall(self, trainer):
        self._world.stall(trainer)
        self._later(self._duration(), self._world.resume, trainer)

    def _cut(self, program):
        world, random = self._world, self._random
        others = [machine for machine in world.machines if machine is not program.machine]
        sides = random.sample([[program.machine], random.choice([others, others, random.sample(others, 1)])], 2)
        self._later(self._duration(), world.mend, world.cut(*sides, one_way=random.random() < 0.3))

    def _reset(self, program):
        sockets = list(program.machine.sockets)
        for socket in self._random.choice([sockets, self._random.sample(sockets, len(sockets[:1]))]):
            self._world.reset(socket)

    def _lag(self, program):
        program.log("LAGS")
        program.machine.latency_seconds = self._random.uniform(0.1, 1.0)
        self._world.clock.after(self._duration(), setattr, program.machine, "latency_seconds", 0.005)

    def _move(self, program):
        self._world.move(program.machine)

    def _spoil_batches(self, program):
        batches, everyone = self._random.randint(1, 2), self._random.random() < 0.6
        for trainer in self._world.trainers:
            if everyone or trainer is program:
                trainer.log(f"GETS NaN IN {batches} BATCH(ES)")
                trainer.bad_batches = batches

    def _pause(self, trainer):
        trainer.log("WILL PAUSE")
        trainer.pause_seconds = self._duration()

    def _drift(self, trainer):
        if trainer.is_running:
            trainer.log("DRIFTS")
            trainer.drift()

    def _duration(self):
        """Often near the silence limit, where recovery races the write-off."""
        return self._random.choice([0.1, 0.1, 2, 5, 8]) * self._random.uniform(0.7, 1.3)

    def _later(self, seconds, action, *arguments):
        self._world.clock.after(seconds, lambda: self._is_over or action(*arguments))


class KeptStorm(Storm):
    """With what can befall a kept run besides."""

    most_faults, moments_of_a_round = 7, (*_MOMENTS_OF_A_ROUND, "disk", "disk", "disk")

    _directives = 0  # how many the organiser has tried to give

    def reset_if_stuck(self):
        """One directive may take away the step that another goes back to. The run then waits, until a reset."""
        keeper = self._world.keepers[0]
        if self._directives > 1 and (directive := keeper.node.directives.by_run.get(RUN)) and directive.rollback_step:
            keeper.go_back()

    def _faults_for(self, victim):
        faults = [self._slow_disk, self._fill_disk, self._kill_keeper, self._bring_strangers, self._bring_other_origin]
        faults += [self._roll_back, self._cut, self._lag, self._restart_trainers]
        return [*super()._faults_for(victim), *faults, *faults, self._reset_run]

    def _keeper_for(self, victim):
        return victim if victim in self._world.keepers else self._random.choice(self._world.keepers)

    def _kill_keeper(self, victim):
        self._kill(self._keeper_for(victim))

    def _slow_disk(self, victim):
        keeper = self._keeper_for(victim)
        keeper.log("GETS A SLOW DISK")
        keeper.disk.seconds_a_change = self._random.uniform(0.1, 2)
        self._later(2 * self._duration(), keeper.disk.mend)

    def _fill_disk(self, victim):
        keeper = self._keeper_for(victim)
        keeper.log("GETS A FULL DISK")
        keeper.disk.fill()
        self._later(2 * self._duration(), keeper.disk.mend)

    def _bring_strangers(self, _):
        for trainer in self._world.trainers:
            self._kill(trainer)
            trainer.checkpoint = None

    def _bring_other_origin(self, _):
        self._kill(trainer := self._random.choice(self._world.trainers))
        trainer.steps_elsewhere = self._random.choice([1, 50])

    def _reset_run(self, victim):
        self._go_back(self._keeper_for(victim), None)

    def _roll_back(self, victim):
        keeper = self._keeper_for(victim)
        self._go_back(keeper, max(keeper.saved.step - self._random.randint(0, 2), 1))

    def _go_back(self, keeper, step):
        if keeper.is_running:
            self._directives += 1
            keeper.go_back(step)
