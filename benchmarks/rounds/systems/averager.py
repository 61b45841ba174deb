"""Averager, through its public interface and with no tuning."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from averager_client import Averager
from benchmarks.rounds.systems import PORT, Average, Seat, wait_until


@dataclass(frozen=True)
class Ours:
    averager: Averager
    tensors: list[torch.Tensor]

    def __call__(self) -> None:
        self.averager.average(self.tensors)


@contextlib.contextmanager
def connect(seat: Seat, tensors: list[torch.Tensor]) -> Iterator[Average]:
    row = seat.row
    address, first = f"{seat.ip}:{PORT}", f"{seat.ips[0]}:{PORT}"
    if row.tls:
        os.environ["AVERAGER_SECRET"] = seat.secret
    trainer = functools.partial(
        Averager,
        compression=f"powersgd:{row.powersgd_rank}" if row.powersgd_rank else "fp16",
        reduction=row.reduction,
        min_trainers=seat.peers,
        insecure=not row.tls,
    )
    with contextlib.ExitStack() as stack:
        if row.servers:
            stack.enter_context(_server(seat, listen=address, join=first))
            averager = stack.enter_context(trainer(peer=address))
        else:
            averager = stack.enter_context(trainer(listen=address, join=first))
        yield Ours(averager, tensors)


@contextlib.contextmanager
def _server(seat: Seat, listen: str, join: str) -> Iterator[None]:
    command = [sys.executable, "-m", "averager", "serve", "--listen", listen, "--join", join]
    with subprocess.Popen(command if seat.row.tls else [*command, "--insecure"]) as server:
        try:
            wait_until(lambda: server.poll() is not None or _listening(seat.ip))
            yield
        finally:
            server.terminate()


def _listening(ip: str) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((ip, PORT)) == 0
