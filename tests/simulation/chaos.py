"""The stories that seeds tell about nodes: a recovery against the clock, or a storm."""

import dataclasses

from averager.wire.features import CHANGES, HEAD_START
from tests.simulation.guarantees import require
from tests.simulation.peer import SILENCE_SECONDS
from tests.simulation.trainer import Habits

_MOMENTS_OF_A_ROUND = ["plan", "exchange", "staged", "staged", "staged", "verdict", "verdict", "commit"]
_MOMENTS_OF_A_HEAD_START = ["forecast", "head start", "head start"]
_MOMENTS_OF_RECOVERY = ["hello", "roster", "abort", "verdict"]
_FEATURES = CHANGES, HEAD_START, "of a later release"  # so that newer servers take over in the midst of it all
_FORMING_SECONDS = 15.0
_HEALING_SECONDS = 90.0  # past the penalties that a storm's cuts can earn
_SECONDS_AFTER_KILL = 2.0
_SECONDS_AFTER_SILENCE = 8.0


def play(world, seed):
    (recovery if seed % 8 == 0 else storm)(world)


def storm(world):
    """Anything may happen to anyone, and then it all heals."""
    random = world.random
    habits = Habits(
        min_trainers=random.choice([1, 2, 2, 2]),
        patience_seconds=random.choice([0.5, 3.0, 10.0]),
        rank=random.choice([0, 0, 4]),
        shape=random.choice([(16, 16), (1024, 1024)]),  # one reducer, or many
    )
    count, has_invites = random.choice([2, 3, 3, 3, 4, 4, 5]), random.random() < 0.3
    machines = _build(world, count, lambda first: _vary(random, habits, first), has_invites=has_invites)
    stagger = random.choice([0, 0, 0.1, 3])
    for machine in machines:
        world.clock.after(random.uniform(0, stagger), world.start, machine)
    Storm(world).blow()
    heal(world)


def recovery(world):
    """A healthy swarm loses machines in mid-round. The survivors must finish that same call, in time."""
    random = world.random
    habits = Habits(min_trainers=1, rank=random.choice([0, 4]), shape=random.choice([(16, 16), (1024, 1024)]))
    machines = _build(world, random.randint(3, 5), lambda first: habits, slowest_latency_seconds=0.01)
    for machine in machines:
        world.start(machine)
    world.expect("one swarm", world.is_one_swarm, within=_FORMING_SECONDS)
    for _ in range(random.randint(1, 3)):
        _expect_results(world, world.trainers_on(*machines), within=_FORMING_SECONDS)

    moments = []
    world.at_next(random.choice(_MOMENTS_OF_A_ROUND + ["between phases"] * bool(habits.rank)), moments.append)
    world.expect("the moment for the fault", lambda: moments, within=5)
    fault = random.choice([world.kill, world.kill, world.freeze, world.isolate])
    world.guarantees.forbids_write_offs = fault == world.kill
    survivors = _strike(world, fault, machines, times=random.randint(1, 2))

    round_seconds = 1.1 * habits.compute_seconds + (1.0 if habits.rank else 0.5)
    grace_seconds = _SECONDS_AFTER_KILL if fault == world.kill else _SECONDS_AFTER_SILENCE
    victims = [machine for machine in machines if machine not in survivors]
    if len(victims) > 1 and not all(victim.dialable for victim in victims):
        grace_seconds += SILENCE_SECONDS  # a new leader cannot ask after such a peer, only wait for it
    trainers = world.trainers_on(*survivors)
    _expect_results(world, trainers, within=round_seconds + grace_seconds)
    require(all(call.plan for trainer in trainers for call in trainer.calls), "a survivor's call failed")
    world.guarantees.forbids_write_offs = False
    heal(world)


def heal(world):
    """Ends every fault, and demands one swarm and a fresh result for every trainer."""
    machines = list(world.setups)
    world.mend()
    for machine in machines:
        world.thaw(machine)
    leaving = [setup.peer for setup in world.setups.values() if setup.peer and setup.peer.is_leaving]
    world.expect("closing peers to exit", lambda: not any(peer.is_alive for peer in leaving), within=6)
    for machine in machines:
        world.start(machine)
        world.replace_trainers(machine)
    trainers = world.trainers_on(*machines)
    for trainer in trainers:
        trainer.habits.timeout_seconds = None
    world.expect("one swarm", world.is_one_swarm, within=_HEALING_SECONDS)
    _expect_results(world, trainers, within=_HEALING_SECONDS)
    world.expect("still one swarm", world.is_one_swarm, within=_HEALING_SECONDS)


class Storm:
    """A few faults, close enough to overlap. Most wait for a delicate moment, and strike whoever reaches it."""

    def __init__(self, world):
        self._world, self._random = world, world.random
        self._machines = list(world.setups)
        self._is_over = False

    def blow(self):
        world, random = self._world, self._random
        world.run(random.uniform(0, random.choice([4, 8])))  # head starts begin with the third round
        if random.random() < 0.4:
            world.at_next("abort", self._give_up)
        for _ in range(random.randint(1, 4)):
            if random.random() < 0.8:
                world.at_next(
                    random.choice([*_MOMENTS_OF_A_ROUND, *_MOMENTS_OF_A_HEAD_START, "between phases"]), self._strike
                )
            else:
                self._strike(random.choice(self._machines))
            world.run(random.choice([0, 0.1, 1, 2, 4]) * random.uniform(0.5, 1.5))
        world.run(random.choice([2, 6, 12]))
        self._is_over = True

    def _strike(self, at_hand):
        random = self._random
        victim = random.choice([at_hand, at_hand, random.choice(self._machines), *self._world.leaders()[:1]])
        faults = [self._kill, self._kill, self._close, self._freeze, self._reset, self._delay, self._upset_trainer]
        self._later(random.choice([0, 0, 0.02]), random.choice(faults + 4 * [self._cut]), victim)
        if random.random() < 0.4 and not self._is_over:
            self._world.at_next(random.choice(_MOMENTS_OF_RECOVERY), self._strike)

    def _give_up(self, machine):
        """Trainers time out just as their attempt is dropped, when it is least clear whether they were counted."""
        for trainer in self._world.trainers_on(machine):
            self._later(0, machine.run, trainer.time_out, trainer.call)
        self._world.at_next("abort", self._give_up)

    def _kill(self, machine):
        self._world.kill(machine)
        self._later(self._duration(), self._world.start, machine)

    def _close(self, machine):
        self._world.close(machine)
        self._later(self._duration(), self._world.start, machine)

    def _freeze(self, machine):
        self._world.freeze(machine)
        self._later(self._duration(), self._world.thaw, machine)

    def _cut(self, machine):
        random = self._random
        others = [other for other in self._machines if other is not machine]
        random.shuffle(others)
        split = random.randrange(len(others))
        alone, pair = ([machine], others), ([machine], others[:1])
        partition = [machine, *others[:split]], others[split:]
        sides = random.sample(random.choice([alone, partition, pair]), 2)
        self._later(self._duration(), self._world.mend, self._world.cut(*sides, one_way=random.random() < 0.3))

    def _reset(self, machine):
        if machine.sockets:
            self._world.reset(self._random.choice(list(machine.sockets)))

    def _delay(self, machine):
        self._world.log(machine.name, "LAGS")
        self._world.clock.after(self._duration(), setattr, machine, "latency_seconds", 0.005)
        machine.latency_seconds = self._random.uniform(0.1, 1.0)

    def _upset_trainer(self, machine):
        world = self._world
        if machine.is_frozen or not world.is_up(machine) or not (trainers := world.trainers_on(machine)):
            return
        trainer = self._random.choice(trainers)
        if world.setups[machine].standalone and self._random.random() < 0.7:
            mishap = self._random.choice([trainer.kill, trainer.close, trainer.reconnect, trainer.reconnect])
            world.log(machine.name, f"{mishap.__name__.upper()}: {trainer.id}")
            mishap()
        else:
            trainer.time_out(trainer.call)

    def _duration(self):
        """Often near the silence limit, where recovery races the write-off."""
        return self._random.choice([0.1, 2, 5, 5, 8, 14, 14]) * self._random.uniform(0.7, 1.3)

    def _later(self, seconds, action, *arguments):
        self._world.clock.after(seconds, lambda: self._is_over or action(*arguments))


def _build(world, count, choose_habits, slowest_latency_seconds=0.1, has_invites=False):
    """The first two machines have a trainer each. The first can be dialled, and is in every join list."""
    random, names = world.random, "abcde"[:count]
    fewest_features = random.choice([0, 2, 2])  # one peer without head starts would keep all from them
    join = names if random.random() < 0.4 else names[0]
    for index, name in enumerate(names):
        standalone = random.random() < 0.3
        trainers = random.randint(index < 2, 2) if standalone else 1
        reach = random.choice(["open"] * 5 + ["outbound-only", "undialable"]) if index else "open"
        world.add(
            name,
            join=join,
            habits=[choose_habits(index == 0) for _ in range(trainers)],
            standalone=standalone,
            invite=name if has_invites and random.random() < 0.5 else "",
            features=_FEATURES[: random.randint(fewest_features, len(_FEATURES))],
            outbound_only=reach == "outbound-only",
            dialable=reach == "open",
            latency_seconds=random.choice([0.0005, 0.005, slowest_latency_seconds]),
            transfer_seconds=random.uniform(0.02, 0.3),
        )
    return list(world.setups)


def _vary(random, habits, must_have_weight):
    return dataclasses.replace(
        habits,
        compute_seconds=random.choice([1.0, 1.5, 2.5]),
        timeout_seconds=random.choice([None, None, None, random.uniform(0.2, 2), random.uniform(2, 9)]),
        weight=random.choice([1.0, 3.0] if must_have_weight else [0.0, 1.0, 1.0, 2.0, 3.0]),
    )


def _strike(world, fault, machines, times):
    """Favours the leader, and spares one machine that can be dialled. Returns the survivors."""
    random, survivors = world.random, list(machines)
    for _ in range(times):
        world.run(random.choice([0, 0.01, 0.05]))
        eligible = [m for m in survivors if any(other.dialable and other is not m for other in survivors)]
        victim = random.choice(eligible + 2 * [m for m in world.leaders() if m in eligible])
        fault(victim)
        survivors.remove(victim)
    return survivors


def _expect_results(world, trainers, within):
    since = world.clock.now

    def have_results():
        return all(t.calls and t.calls[-1].plan and t.calls[-1].ended_at > since for t in trainers)

    world.expect("a result for every trainer", have_results, within=within)
