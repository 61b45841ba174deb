"""`pytest --device second` or `--device cuda` runs the training tests on that device.

One process serves one device, because torch takes the second device for its only accelerator.
"""

import shutil

import pytest
import torch

from tests import hardware
from tests.hardware import second_device

ACCELERATORS = second_device.NAME, "cuda"


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", *ACCELERATORS], default="cpu", help="where the training tests train")


def pytest_configure(config):
    config.addinivalue_line("markers", "devices(*names): the test exists for these devices only")
    hardware.device = config.getoption("device")
    if hardware.device == second_device.NAME and not _what_is_missing():
        second_device.register()


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_for_this_device(item)])
    items[:] = filter(_is_for_this_device, items)


def pytest_runtest_setup():
    if reason := _what_is_missing():
        pytest.skip(reason)


def _is_for_this_device(item):
    return all(hardware.device in marker.args for marker in item.iter_markers("devices"))


def _what_is_missing():
    if hardware.device == second_device.NAME and not shutil.which(second_device.COMPILER):
        return f"the second device is built with a C++ compiler, and there is no `{second_device.COMPILER}` on the PATH"
    if hardware.device == "cuda" and not torch.cuda.is_available():
        return "needs a GPU"
    return None
