"""All that a program could use of a release is still there: the Python API, the protocol and the commands."""

import pickle
import re

import pytest

import averager_client
from tests.releases import surface

# Plain text, and no line so long that it wraps.
WIDE = {"COLUMNS": 500, "TERMINAL_WIDTH": 500, "TERM": "dumb", "NO_COLOR": 1}


@pytest.mark.parametrize(
    ("describe", "sample"),
    [
        (surface.client, "Averager.average has weight=1.0 by default"),
        (surface.adapters, "averager_client.huggingface.SwarmTrainer.__init__ takes optimizer by keyword"),
        (surface.protocol, "peer_pb2: averager.v1.Upload.chunk = 2: LABEL_OPTIONAL .averager.v1.Chunk in kind"),
    ],
    ids=["client", "adapters", "protocol"],
)
def test_nothing_has_changed_or_gone(old, new, describe, sample):
    before, now = old.worker.call(describe), new.worker.call(describe)
    assert sample in before.facts
    assert sorted(before.facts - now.facts) == []
    assert {name: more for name, then in before.required.items() if (more := now.required[name] - then)} == {}


def test_what_the_adapters_import_of_averager_exists(new):
    assert new.worker.call(surface.import_for_adapters) >= len(surface.ADAPTERS)


def test_pickled_errors_come_back_whole(old):
    errors = [*old.worker.call(surface.pickled_errors), old.worker.call(surface.pickled_refusal)]
    for name, arguments, attributes, data in errors:
        error = pickle.loads(data)
        assert isinstance(error, getattr(averager_client, name))
        assert error.args == arguments
        assert {attribute: getattr(error, attribute) for attribute in attributes} == attributes


def command_line(side):
    def help_of(*command, module="averager"):
        return side.command(*command, "--help", module=module, **WIDE)

    demo, root = help_of(module="averager_client.demo"), help_of()
    commands = re.findall(r"^\W{1,4}([a-z][a-z-]*)  ", root.output().partition("Commands")[2], re.MULTILINE)
    pages = {"demo": demo, "averager": root, **{f"averager {command}": help_of(command) for command in commands}}
    return {f"{name} {fact}" for name, page in pages.items() for fact in read_help(page.output())}


def read_help(page):
    usage = re.search(r"Usage:.*\[OPTIONS\](.*)", page)[1].split()
    needed = sum(not word.startswith("[") for word in usage)
    yield from (f"takes {count} arguments" for count in range(needed, len(usage) + 1))
    for flags in re.findall(r"^\W{1,6}?((?:--?[a-z][a-z-]*[ ,]+)+)", page, re.MULTILINE):
        yield from flags.replace(",", " ").split()


def test_every_command_and_flag_is_still_there(old, new):
    before = command_line(old)
    assert before >= {"averager --version", "averager serve --join", "averager revoke takes 2 arguments", "demo --data"}
    assert sorted(before - command_line(new)) == []
