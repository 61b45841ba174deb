"""Child processes that run one release's code, or today's."""

import concurrent.futures
import contextlib
import functools
import http.client
import itertools
import os
import pickle
import re
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

from benchmarks import releases
from tests.releases import child
from tests.releases.forks import Forks
from tests.support import DEADLINE_SECONDS, wait_until

_serials = itertools.count()


@dataclass(frozen=True)
class Code:
    name: str
    forks: Forks
    installed: Path | None = None  # None is whatever this process imports

    @property
    def path(self):
        return [os.path.abspath(entry) for entry in (self.installed, *sys.path) if entry is not None]

    @property
    def packages(self):
        if self.installed:
            return [self.installed.resolve() / package for package in releases.PACKAGES]
        return releases.package_folders()


class Process:
    def __init__(self, code, folder, variables, main, *arguments):
        self._log = folder / f"{code.name}-{next(_serials)}.log"
        environment = {
            **os.environ,
            "XDG_STATE_HOME": str(folder / "state-home"),
            "AVERAGER_SILENCE": "30",  # so that a busy machine deposes no leader
            **variables,
        }
        environment = {name: str(value) for name, value in environment.items() if value is not None}
        entry = code.path, code.packages, folder, environment, self._log, main, arguments
        self._forks = code.forks
        self._pid, self._pipe = self._forks.start(child.enter, *entry)

    @property
    def stdout(self):
        return self._read(".out")

    @property
    def stderr(self):
        return self._read(".err")

    @property
    def exit_status(self):
        return self._forks.exit_status(self._pid)

    def wait(self):
        wait_until(lambda: self.exit_status is not None, f"{self._log.stem} has ended")
        return self.exit_status

    def stop(self):
        self._forks.terminate(self._pid)
        return self.wait()

    def kill(self):
        self._forks.kill(self._pid)
        self.wait()

    def _read(self, suffix):
        path = self._log.with_suffix(suffix)
        return path.read_text("utf-8", errors="replace") if path.exists() else ""


class Command(Process):
    def __init__(self, code, folder, variables, *arguments, module="averager"):
        super().__init__(code, folder, variables, child.run_module, module, *arguments)
        self._pipe.close()

    def output(self):
        assert self.wait() == 0, self.stderr
        return self.stdout


class Server(Command):
    """Its addresses are read from what it prints: another test could take a port that was picked for it."""

    @functools.cached_property
    def address(self):
        return self._announced(r"Listening on (127\.0\.0\.1:\d+)\D")

    @functools.cached_property
    def _http_address(self):
        return self._announced(r"http://(127\.0\.0\.1:\d+)/")

    def fetch(self, route):
        """Returns the page's content type and its text."""
        with contextlib.closing(http.client.HTTPConnection(self._http_address, timeout=DEADLINE_SECONDS)) as web:
            web.request("GET", route)
            with web.getresponse() as answer:
                assert answer.status == 200, f"{route} gave {answer.status}"
                return answer.headers.get_content_type(), answer.read().decode()

    def _announced(self, pattern):
        def find():
            assert self.exit_status is None, f"the server has ended:\n{self.stderr}"
            return re.search(pattern, self.stdout + self.stderr)

        return wait_until(find, f"the server prints {pattern}")[1]


class WorkerError(Exception):
    """Stands for an exception in a worker. `kinds` names its class and that one's bases."""

    def __init__(self, kinds, traceback):
        super().__init__(traceback)
        self.kinds = kinds


@contextlib.contextmanager
def raises_in_worker(kind):
    with pytest.raises(WorkerError) as caught:
        yield
    assert kind in caught.value.kinds, caught.value


class Worker(Process):
    """Calls functions and hosts objects, by the names of their modules. It serves several threads at once."""

    def __init__(self, code, folder, variables):
        super().__init__(code, folder, variables, child.work)
        self._answers, self._sending = {}, threading.Lock()
        self._reader = threading.Thread(target=self._read_answers, daemon=True)
        self._reader.start()

    def call(self, function, *arguments, **options):
        return self.ask("call", function.__module__, function.__name__, arguments, options)

    def make(self, kind, *arguments, **options):
        return _Proxy(self, self.ask("make", kind.__module__, kind.__name__, arguments, options))

    def ask(self, method, *arguments):
        serial, answer = next(_serials), concurrent.futures.Future()
        with self._sending:
            if self._pipe.closed:
                raise self._ended()
            self._answers[serial] = answer
            # Not `send`, which would move tensors into memory that both processes share.
            self._pipe.send_bytes(pickle.dumps((serial, method, arguments)))
        return answer.result()

    def kill(self):
        super().kill()
        self._reader.join()

    def _read_answers(self):
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    serial, error, value = pickle.loads(self._pipe.recv_bytes())
                    answer = self._answers.pop(serial)
                    answer.set_exception(WorkerError(*error)) if error else answer.set_result(value)
        finally:
            with self._sending:
                self._pipe.close()
            for answer in self._answers.values():
                answer.set_exception(self._ended())

    def _ended(self):
        return ConnectionError(f"the worker has ended:\n{self.stderr}")


class _Proxy:
    def __init__(self, worker, handle):
        self._worker, self._handle = worker, handle

    def __getattr__(self, method):
        return lambda *arguments, **options: self._worker.ask("use", self._handle, method, arguments, options)
