"""What its followers cost a real leader with a link of 100 Mbit/s. Needs root. `make bench-scale`.

The leader is an `averager serve` on a host of its own, which takes no share. All other peers are on a second host, in
a few processes. The bytes are those that the leader's interface counts, with every header.
"""

import argparse
import os
import secrets
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import torch

from averager_client import Averager
from benchmarks import hosts
from benchmarks.rounds.fleet import environment_for

PROCESSES = 4
VALUES = 2**14
WARMUP_ROUNDS, ROUNDS = 4, 10
IDLE_SECONDS = 10


def measure(size: int) -> None:
    environment = environment_for(None) | {"AVERAGER_SECRET": secrets.token_urlsafe(32)}
    with ExitStack() as stack:
        alone, crowded = stack.enter_context(hosts.network(2))
        alone.shape(100)

        def start(host: hosts.Host, *arguments: str) -> subprocess.Popen[str]:
            command, pipe = [*host.prefix, sys.executable, "-m", *arguments], subprocess.PIPE
            process = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        address = f"{alone.ip}:7700"
        leader = start(alone, "averager", "serve", "--listen", address, "--bandwidth", "0.001")
        if not leader.stdout.readline():
            sys.exit(f"The leader has not started:\n{leader.stderr.read()}")
        workers = [start(crowded, "benchmarks.crowd", str(size), "--join", address) for _ in range(PROCESSES)]

        def totals() -> list[float]:
            return [
                time.monotonic(),
                sum(psutil.Process(leader.pid).cpu_times()[:2]),
                alone.bytes_received,
                alone.bytes_sent,
            ]

        _take_rounds(workers, WARMUP_ROUNDS)
        first = totals()
        _take_rounds(workers, ROUNDS)
        second = totals()
        time.sleep(IDLE_SECONDS)
        third = totals()
    seconds, *busy = ((end - start) / ROUNDS for start, end in zip(first, second, strict=True))
    idle = [(end - start) / IDLE_SECONDS for start, end in zip(second[1:], third[1:], strict=True)]
    figures = (f"{1000 * cpu:6.0f}  {taken / 1000:5.0f}  {sent / 1000:6.0f}" for cpu, taken, sent in (busy, idle))
    print(f"{size:5}  {seconds:7.2f}  {'          '.join(figures)}", flush=True)


def _take_rounds(workers: list[subprocess.Popen[str]], count: int) -> None:
    for worker in workers:
        print(count, file=worker.stdin, flush=True)
    for worker in workers:
        if not worker.stdout.readline():
            sys.exit(f"A trainer has failed:\n{worker.stderr.read()}")


def _work(size: int, address: str) -> None:
    """Each line of input asks for a number of rounds."""
    trainers = [Averager(join=address, compression="fp16", min_trainers=size) for _ in range(size // PROCESSES)]

    def average(trainer: Averager, count: int) -> None:
        for _ in range(count):
            result = trainer.average(tensor := torch.ones(VALUES), timeout=120)
            if len(result.trainers) != size or not torch.allclose(tensor, torch.ones(VALUES)):
                raise RuntimeError("A mean is wrong.")

    with ThreadPoolExecutor(len(trainers)) as threads:
        for line in sys.stdin:
            list(threads.map(average, trainers, [int(line)] * len(trainers)))
            print("done", flush=True)
    os._exit(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.crowd", description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[8, 16, 32, 64], help=f"multiples of {PROCESSES}")
    parser.add_argument("--join", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.join:
        _work(options.sizes[0], options.join)
    if not hosts.available():
        sys.exit(hosts.available().reason)
    print("                 a round:               an idle second:")
    print("peers  round s  CPU ms  kB in  kB out          CPU ms  kB in  kB out")
    for each in options.sizes:
        measure(each)
