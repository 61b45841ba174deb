"""`make compose-test`: the swarm of deploy/compose.yaml, in real containers, through one fault after another."""

import http.client
import secrets
import signal
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tests.deploy.project import Failure, Project, Report, Start, temporary_project

T = TypeVar("T")

PEERS = ("peer-1", "peer-2", "peer-3")
KEEPER = "peer-1"
LATE_TRAINER = "trainer-int8"
MIN_TRAINERS = 2
LEARNT_LOSS = 0.3  # guessing scores 1.1
TRAINED_LOSS = 0.7  # a model that has learnt stays below this, also after a bad step
WAIT_SECONDS = 300
POLL_SECONDS = 1


class Scenario:
    def __init__(self, project: Project) -> None:
        self.project = project
        services = project.services()
        self.trainers = {name: service["environment"] for name, service in services.items() if "trainer" in name}
        self.replicas = dict.fromkeys(self.trainers, 1)
        self.killed = ""

    def the_image_builds(self) -> None:
        self.project.compose("build")

    def the_peers_form_one_swarm(self) -> None:
        self.project.compose("up", "--detach", "--wait", *PEERS)
        self._await_swarm(PEERS)
        user = self.project.compose("exec", "-T", PEERS[0], "id", "-u").strip()
        require(user != "0", "the peer runs as root")

    def every_trainer_gets_the_weighted_mean(self) -> None:
        for run, services in self._runs(PEERS).items():
            with ThreadPoolExecutor(len(services)) as pool:
                checks = [pool.submit(self._check_mean, service, services) for service in services]
            rounds = {check.result() for check in checks}
            require(len(rounds) == 1, f"the trainers of {run} were in different rounds: {rounds}")

    def the_trainers_train_together(self) -> None:
        self.project.compose("up", "--detach")
        self._await_equal_replicas(PEERS)

    def the_dashboard_is_served(self) -> None:
        address = self.project.compose("port", PEERS[0], "7780").strip()
        require("<html" in fetch(address, "/"), "the dashboard is not a page")
        wait_for("metrics of the run", lambda: 'averager_run_trainers{run="dense"} 3' in fetch(address, "/metrics"))

    def training_outlives_the_leader(self) -> None:
        self.killed = self._await_swarm(PEERS)
        container = self.project.container(self.killed)
        self.project.docker("kill", container)
        self._await_training_without(self.killed)
        self.project.docker("start", container)
        self._await_swarm(PEERS)
        self._await_equal_replicas(PEERS)

    def a_disconnected_peer_comes_back(self) -> None:
        leader = self._await_swarm(PEERS)
        peer = next(peer for peer in PEERS if peer not in (leader, self.killed))
        network, container = f"{self.project.name}_default", self.project.container(peer)
        self.project.docker("network", "disconnect", network, container)
        self._await_training_without(peer)
        self.project.docker("network", "connect", "--alias", peer, network, container)
        self._await_swarm(PEERS)
        self._await_equal_replicas(PEERS)

    def a_late_trainer_catches_up(self) -> None:
        self.replicas[LATE_TRAINER] = 2
        self.project.compose("up", "--detach", "--scale", f"{LATE_TRAINER}=2")
        self._await_equal_replicas(PEERS)

    def the_replicas_end_equal_and_have_learnt(self) -> None:
        self._await_equal_replicas(PEERS, loss_below=LEARNT_LOSS)

    def the_runs_outlive_every_trainer(self) -> None:
        runs = self._runs(PEERS)
        reached = {run: max(report.step for report in self.project.reports(services)) for run, services in runs.items()}
        self._await_kept(reached)
        self.project.compose("kill", *self.trainers)
        self.project.compose("kill", KEEPER)
        self._require_no_traceback()  # a container's log goes with it
        self.project.compose("rm", "--force", KEEPER, *self.trainers)  # so that only the volume is left of the runs

        self.project.compose("up", "--detach", "--wait", KEEPER)
        self._await_swarm(PEERS)
        kept = self._await_kept(reached)
        self.replicas[LATE_TRAINER] = 1
        self.project.compose("up", "--detach")
        for run, services in runs.items():
            starts = self._await_starts(services)
            # The first two may take steps before a third has started.
            require(min(start.step for start in starts) == kept[run], f"{run} was kept at {kept[run]}, but: {starts}")
            require(all(start.loss < TRAINED_LOSS for start in starts), f"{run} lost what it had learnt: {starts}")
            print(f"    {run}: newcomers went on from the keeper's step {kept[run]}", flush=True)
        self._await_equal_replicas(PEERS)

    def everything_stops_cleanly(self) -> None:
        self.project.compose("stop", "--timeout", "60")
        containers = self.project.compose("ps", "--all", "--quiet").split()
        exits = self.project.docker("inspect", "--format", "{{.Name}} {{.State.ExitCode}}", *containers).splitlines()
        require(all(line.endswith(" 0") for line in exits), f"not all exited with 0: {exits}")
        self._require_no_traceback()

    def a_secret_is_kept_until_one_is_supplied(self) -> None:
        generated = self._store_secret()
        require(self._store_secret() == generated, "the generated secret changed")
        supplied = self.project.environment["AVERAGER_SECRET"] = secrets.token_hex(24)
        require(self._store_secret() == supplied, "the supplied secret was not used")

    def _require_no_traceback(self) -> None:
        logs = self.project.logs()
        require("Traceback" not in logs, f"a container printed a traceback:\n{logs[logs.find('Traceback') :][:5000]}")

    def _store_secret(self) -> str:
        self.project.compose("run", "--rm", "-T", "secret")
        return self.project.compose("run", "--rm", "-T", "--entrypoint", "cat", "secret", "secret").strip()

    def _check_mean(self, service: str, run: list[str]) -> str:
        script = Path(__file__).with_name("check_mean.py").read_text()
        command = "run", "--rm", "-T", "--no-deps", "--entrypoint", "python", service
        return self.project.compose(*command, "-", str(run.index(service)), str(len(run)), stdin=script)

    def _runs(self, peers: tuple[str, ...]) -> dict[str, list[str]]:
        """The services of each run that has enough trainers on these peers."""
        runs = defaultdict(list)
        for service, settings in self.trainers.items():
            if settings["PEER"] in peers:
                runs[settings["RUN"]].append(service)
        return {run: services for run, services in runs.items() if len(services) >= MIN_TRAINERS}

    def _await_training_without(self, lost: str) -> None:
        rest = tuple(peer for peer in PEERS if peer != lost)
        self._await_swarm(rest)
        self._await_equal_replicas(rest)

    def _await_swarm(self, peers: tuple[str, ...]) -> str:
        """Returns the leader."""
        return wait_for(f"a swarm of exactly {peers}", lambda: self._leader_of(peers))

    def _leader_of(self, peers: tuple[str, ...]) -> str | None:
        status = self.project.status(next(peer for peer in peers if peer != self.killed))
        names = {peer["id"]: peer["name"] for peer in status["peers"]}
        return names.get(status["leader"]) if sorted(names.values()) == sorted(peers) else None

    def _await_kept(self, least: dict[str, int]) -> dict[str, int]:
        """Returns the step of each run that is on the keeper's disk."""

        def saved_steps() -> dict[str, int] | None:
            runs = self.project.status(KEEPER)["runs"]
            saved = {run: keeper["saved_step"] for run in runs for keeper in runs[run]["keepers"]}
            return saved if all(saved.get(run, 0) >= step for run, step in least.items()) else None

        return wait_for(f"the keeper to hold at least the steps {least}", saved_steps)

    def _await_starts(self, services: list[str]) -> list[Start]:
        wait_for(f"{services} to catch up", lambda: len(self.project.starts(services)) == len(services))
        return self.project.starts(services)

    def _await_equal_replicas(self, peers: tuple[str, ...], loss_below: float = float("inf")) -> None:
        runs = self._runs(peers)
        require(bool(runs), f"no run has enough trainers on {peers}")
        for run, services in runs.items():
            reports = self._await_joint_step(services, loss_below)
            require(len({report.weights for report in reports}) == 1, f"the replicas of {run} differ: {reports}")
            print(f"    {run}: {len(reports)} equal replicas at step {reports[0].step}", flush=True)

    def _await_joint_step(self, services: list[str], loss_below: float) -> list[Report]:
        """The reports of a step still to come, to which exactly these services' trainers contributed."""
        past = max((report.step for report in self.project.reports(services)), default=0)
        trainers = sum(self.replicas[service] for service in services)

        def joint_step() -> list[Report] | None:
            steps = defaultdict(list)
            for report in self.project.reports(services):
                if report.step > past and report.trainers == trainers and report.loss < loss_below:
                    steps[report.step].append(report)
            return next((reports for reports in steps.values() if len(reports) == trainers), None)

        return wait_for(
            f"a step after {past} by all {trainers} of {services}, at a loss below {loss_below}", joint_step
        )


STAGES = (
    Scenario.the_image_builds,
    Scenario.the_peers_form_one_swarm,
    Scenario.every_trainer_gets_the_weighted_mean,
    Scenario.the_trainers_train_together,
    Scenario.the_dashboard_is_served,
    Scenario.training_outlives_the_leader,
    Scenario.a_disconnected_peer_comes_back,
    Scenario.a_late_trainer_catches_up,
    Scenario.the_replicas_end_equal_and_have_learnt,
    Scenario.the_runs_outlive_every_trainer,
    Scenario.everything_stops_cleanly,
    Scenario.a_secret_is_kept_until_one_is_supplied,
)


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


def wait_for(what: str, probe: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + WAIT_SECONDS
    while not (found := probe()):
        require(time.monotonic() < deadline, f"waited {WAIT_SECONDS} s in vain for {what}")
        time.sleep(POLL_SECONDS)
    return found


def fetch(address: str, path: str) -> str:
    connection = http.client.HTTPConnection(address, timeout=60)
    connection.request("GET", path)
    with connection.getresponse() as response:
        require(response.status == 200, f"{path} answered {response.status}")
        return response.read().decode()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    started = time.monotonic()
    with temporary_project() as project:
        scenario = Scenario(project)
        for stage in STAGES:
            print(f"{time.monotonic() - started:4.0f} s  {stage.__name__.replace('_', ' ')}", flush=True)
            stage(scenario)
    print(f"compose: {len(STAGES)} passed, 0 failed")


if __name__ == "__main__":
    main()
