"""A server's disk, in memory. It outlasts its processes, and can be slow or full.

A worker thread waits before each change, so a crash or another thread can come between any two.
"""

import errno
import io
import math
import os
from contextlib import contextmanager
from pathlib import PurePosixPath
from types import SimpleNamespace

from tests.simulation.training.process import Thread, current_process

_QUICK_SECONDS = 0.001


class Disk:
    def __init__(self, on_change):
        self.files, self.folders = {}, {}  # the contents by path, and an ordered set
        self._on_change = on_change
        self._unsynced = {}  # an ordered set of paths
        self.mend()

    def mend(self):
        self.seconds_a_change, self.capacity_bytes = _QUICK_SECONDS, math.inf

    def fill(self):
        self.capacity_bytes = self._used_bytes

    def lose_power(self):
        for path in self._unsynced:
            self.files[path] = self.files[path][: len(self.files[path]) // 2]
        self._unsynced.clear()

    def write(self, path, data):
        self._wait()
        if data and self._used_bytes + len(data) > self.capacity_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self.files[path], self._unsynced[path] = data, None

    def sync(self, path):
        self._wait()
        self._unsynced.pop(path, None)

    def rename(self, path, target):
        self._wait()
        self.files[target] = self.files.pop(path)
        if path in self._unsynced:
            self._unsynced[target] = self._unsynced.pop(path)
        self._on_change()

    def delete(self, path):
        self._wait()
        self.files.pop(path, None)
        self._unsynced.pop(path, None)
        self._on_change()

    @property
    def _used_bytes(self):
        return sum(map(len, self.files.values()))

    def _wait(self):
        if thread := Thread.current():
            process = current_process()
            process.world.reach("disk", process.machine)
            thread.sleep(self.seconds_a_change)


def current_disk():
    process = current_process()
    return process.world.programs[process.machine].disk


class DiskPath(PurePosixPath):
    """As much of `Path` as Averager uses, on the disk of the machine that is running."""

    def exists(self):
        return self in current_disk().files

    def stat(self):
        return SimpleNamespace(st_size=len(self.read_bytes()))

    def iterdir(self):
        disk = current_disk()
        return [path for path in (*disk.folders, *disk.files) if path.parts[:-1] == self.parts]

    def glob(self, pattern):
        return [path for path in self.iterdir() if path.match(pattern)]

    def mkdir(self, **_):
        current_disk().folders[self] = None

    def read_bytes(self):
        if not self.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return current_disk().files[self]

    def write_text(self, text):
        current_disk().write(self, text.encode())

    def touch(self):
        self.write_text("")

    @contextmanager
    def open(self, mode):
        file = _File(b"" if mode == "wb" else self.read_bytes())
        file.fileno = lambda: self
        yield file
        if mode == "wb":
            current_disk().write(self, file.getvalue())

    def replace(self, target):
        current_disk().rename(self, DiskPath(target))

    def unlink(self, missing_ok=False):
        if self.exists():
            current_disk().delete(self)

    def rmtree(self):
        for path in self.iterdir():
            path.unlink()
        del current_disk().folders[self]


class _File(io.BytesIO):
    """Its `fileno` is its path."""
