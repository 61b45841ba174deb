"""What a child process runs. Nothing here imports Averager before the path says which one."""

import importlib
import itertools
import os
import pickle
import runpy
import sys
import threading
import traceback

import torch

from benchmarks import releases


def enter(pipe, path, expected_packages, folder, environment, log, main, arguments):
    for number, suffix in (1, ".out"), (2, ".err"):
        with open(log.with_suffix(suffix), "ab") as file:
            os.dup2(file.fileno(), number)
    sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = path
    assert not sys.modules.keys() & releases.PACKAGES, "Averager was imported before its release was chosen"
    assert releases.package_folders() == expected_packages, f"this process imports {releases.package_folders()}"
    torch.set_num_threads(1)
    torch.seed()  # forks would share one, which machines do not
    main(pipe, *arguments)


def run_module(pipe, module, *arguments):
    """As `python -m` does."""
    pipe.close()
    sys.argv = [module, *map(str, arguments)]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def work(pipe):
    """Answers each request on a thread of its own, since trainers wait for each other."""
    host, sending = _Host(), threading.Lock()

    def answer(serial, method, arguments):
        try:
            reply = pickle.dumps((serial, None, getattr(host, method)(*arguments)))
        except Exception as error:
            kinds = [kind.__name__ for kind in type(error).__mro__]
            reply = pickle.dumps((serial, (kinds, traceback.format_exc()), None))
        with sending:
            pipe.send_bytes(reply)

    while True:
        try:
            request = pickle.loads(pipe.recv_bytes())
        except EOFError:
            os._exit(0)
        threading.Thread(target=answer, args=request, daemon=True).start()


class _Host:
    def __init__(self):
        self._objects, self._handles = {}, itertools.count()

    def call(self, module, function, arguments, options):
        return getattr(importlib.import_module(module), function)(*arguments, **options)

    def make(self, *how):
        handle = next(self._handles)
        self._objects[handle] = self.call(*how)
        return handle

    def use(self, handle, method, arguments, options):
        return getattr(self._objects[handle], method)(*arguments, **options)
