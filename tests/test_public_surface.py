"""All that programs may rely on. A release may add to this, and never changes or removes a line."""

import dataclasses
import inspect
from pathlib import Path

import typer
from google.protobuf.descriptor import FieldDescriptor

import averager_client
from averager.cli import app
from averager.v1 import peer_pb2, swarm_pb2, tensor_pb2, trainer_pb2, training_pb2

PINNED = Path(__file__).with_name("public_surface.txt")
TYPES = {number: name[5:].lower() for name, number in vars(FieldDescriptor).items() if name.startswith("TYPE_")}


def python_api():
    for name in averager_client.__all__:
        kind = getattr(averager_client, name)
        bases = [base.__name__ for base in kind.__bases__ if issubclass(kind, Exception)]
        yield f"class {name}({', '.join(bases)})"
        if dataclasses.is_dataclass(kind):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
            continue
        own = {key for base in kind.__mro__ if base.__module__.startswith("averager") for key in vars(base)}
        for member in sorted(key for key in own if not key.startswith("_") or key == "__init__"):
            if (name, member) != ("RoundFuture", "__init__"):
                yield from _member(f"{name}.{member}", getattr(kind, member))


def _member(name, value):
    yield name
    for place, parameter in enumerate(inspect.signature(value).parameters.values() if callable(value) else ()):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if place:
            yield f"{name}({'*' if parameter.kind == parameter.KEYWORD_ONLY else place}: {parameter.name}{default})"


def commands(group=None, prefix="averager"):
    for name, command in getattr(group or typer.main.get_command(app), "commands", {}).items():
        yield f"{prefix} {name}"
        yield from (f"{prefix} {name} {parameter.opts[0]}" for parameter in command.params)
        yield from commands(command, f"{prefix} {name}")


def protocol():
    for file in (module.DESCRIPTOR for module in (tensor_pb2, swarm_pb2, peer_pb2, trainer_pb2, training_pb2)):
        for message in file.message_types_by_name.values():
            for field in message.fields:
                kind = getattr(field.message_type or field.enum_type, "name", TYPES[field.type])
                yield f"{message.name}.{field.name} = {field.number}: {kind}"
        for enum in file.enum_types_by_name.values():
            yield from (f"{value.name} = {value.number}" for value in enum.values)
        for service in file.services_by_name.values():
            yield from (f"{m.full_name}({m.input_type.name}): {m.output_type.name}" for m in service.methods)


def surface():
    return [*python_api(), *commands(), *protocol()]


def test_nothing_public_has_changed_or_gone():
    assert set(PINNED.read_text().splitlines()) - set(surface()) == set()


def test_nothing_has_become_public_by_accident():
    assert set(surface()) - set(PINNED.read_text().splitlines()) == set()


def test_the_client_has_no_other_public_module():
    folder = Path(averager_client.__file__).parent
    modules = {str(path.relative_to(folder)) for path in folder.rglob("*.py")}
    assert {name for name in modules if not name.startswith("_") and "/_" not in name} == {
        "huggingface.py",
        "lightning.py",
    }
