import json
import logging

from averager.cli.logs import JsonFormatter, TextFormatter
from tests.monitor.samples import ODD_NAME, ODD_NAME_SHOWN


def record_of(name, error=None):
    failure = error and (type(error), error, None)
    return logging.LogRecord("averager", logging.WARNING, "", 0, "Lost %s", (name,), failure)


def test_a_name_cannot_forge_a_line_of_text():
    assert TextFormatter().format(record_of(ODD_NAME)).endswith(f" WARNING Lost {ODD_NAME_SHOWN}")


def test_a_traceback_keeps_its_lines_but_no_control_characters():
    lines = TextFormatter().format(record_of("a peer", ValueError("\x1b[2J"))).split("\n")
    assert lines[1:] == [r"ValueError: \x1b[2J"]


def test_a_json_record_is_one_printable_line():
    line = JsonFormatter().format(record_of(ODD_NAME, ValueError("bad")))
    record = json.loads(line)

    assert line.isprintable()
    assert record.pop("time").endswith("+00:00")
    assert record == {
        "level": "warning",
        "logger": "averager",
        "message": f"Lost {ODD_NAME}",
        "exception": "ValueError: bad",
    }
