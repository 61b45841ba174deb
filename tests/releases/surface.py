"""Describes whichever Averager this process imports. Each fact is a line that later releases must keep true."""

import ast
import importlib
import importlib.util
import inspect
import pickle
import pkgutil
from dataclasses import dataclass, field
from inspect import Parameter
from pathlib import Path

import torch
from google.protobuf.descriptor_pb2 import FileDescriptorProto

import averager.errors
import averager.v1
import averager_client

ADAPTERS = ["averager_client.huggingface", "averager_client.lightning"]
_SPECIAL = {"__init__", "__enter__", "__exit__"}
_NOT_FOR_USERS = {"RoundFuture.__init__"}  # only `average_async` makes one


@dataclass
class Api:
    facts: set = field(default_factory=set)
    required: dict = field(default_factory=dict)  # by callable. Unlike facts, these may only become fewer.

    def add_callable(self, name, parameters):
        self.facts.add(f"{name} can be called")
        self.required[name] = set()
        for place, parameter in enumerate(parameters):
            if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                self.facts.add(f"{name} takes {parameter.kind.description} arguments")
                continue
            if parameter.kind != Parameter.KEYWORD_ONLY:
                self.facts.add(f"{name} takes {parameter.name} at position {place}")
            if parameter.kind != Parameter.POSITIONAL_ONLY:
                self.facts.add(f"{name} takes {parameter.name} by keyword")
            if parameter.default is Parameter.empty:
                self.required[name].add(parameter.name)
            else:
                self.facts.add(f"{name} has {parameter.name}={parameter.default!r} by default")


def client():
    api = Api()
    for name in averager_client.__all__:
        value = getattr(averager_client, name)
        api.facts.add(f"{name} is exported")
        if inspect.isclass(value):
            _add_class(api, name, value)
        elif callable(value):
            api.add_callable(name, inspect.signature(value).parameters.values())
    return api


def _add_class(api, name, kind):
    for base in kind.__mro__:
        if not base.__module__.startswith(("averager", "abc", "typing")) or base.__name__ in averager_client.__all__:
            api.facts.add(f"{name} derives from {base.__name__}")
    if issubclass(kind, Exception) and getattr(averager.errors, name, None) is kind:
        api.facts.add(f"{name} is averager.errors.{name}")
    for member in {*dir(kind), *getattr(kind, "__dataclass_fields__", ())}:
        if _is_public(member) and (label := f"{name}.{member}") not in _NOT_FOR_USERS:
            api.facts.add(f"{label} exists")
            if inspect.isfunction(value := getattr(kind, member, None)):
                api.add_callable(label, inspect.signature(value).parameters.values())


def _is_public(name):
    return not name.startswith("_") or name in _SPECIAL


def adapters():
    """From their source, since the frameworks are not installed."""
    api = Api()
    for module in ADAPTERS:
        for node in _source_of(module).body:
            match node:
                case ast.Assign(targets=[ast.Name("__all__")]):
                    api.facts |= {f"{module}.{name} is exported" for name in ast.literal_eval(node.value)}
                case ast.ClassDef(name) if _is_public(name):
                    api.facts |= {f"{module}.{name} derives from {ast.unparse(base)}" for base in node.bases}
                    for method in node.body:
                        if isinstance(method, ast.FunctionDef) and _is_public(method.name):
                            api.add_callable(f"{module}.{name}.{method.name}", _parameters(method.args))
                case ast.FunctionDef(name) if _is_public(name):
                    api.add_callable(f"{module}.{name}", _parameters(node.args))
    return api


def import_for_adapters():
    """Runs the adapters' imports of Averager itself, and returns how many there were."""
    imports = [
        (module, node)
        for module in ADAPTERS
        for node in _source_of(module).body
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("averager"))
    ]
    for module, node in imports:
        exec(ast.unparse(node), {"__name__": module, "__package__": "averager_client"})
    return len(imports)


def _source_of(module):
    return ast.parse(Path(importlib.util.find_spec(module).origin).read_bytes())


def _parameters(arguments):
    def parameter(argument, kind, default=None):
        return Parameter(argument.arg, kind, default=ast.unparse(default) if default else Parameter.empty)

    positional = [(argument, Parameter.POSITIONAL_ONLY) for argument in arguments.posonlyargs]
    positional += [(argument, Parameter.POSITIONAL_OR_KEYWORD) for argument in arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    for (argument, kind), default in zip(positional, defaults, strict=True):
        yield parameter(argument, kind, default)
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        yield parameter(argument, Parameter.KEYWORD_ONLY, default)
    for argument, kind in (arguments.vararg, Parameter.VAR_POSITIONAL), (arguments.kwarg, Parameter.VAR_KEYWORD):
        if argument:
            yield parameter(argument, kind)


def protocol():
    api = Api()
    for module in pkgutil.iter_modules(averager.v1.__path__):
        if module.name.endswith("_pb2"):
            descriptor = importlib.import_module(f"averager.v1.{module.name}").DESCRIPTOR
            file = FileDescriptorProto.FromString(descriptor.serialized_pb)
            api.facts |= {f"{module.name}: {file.package}.{fact}" for fact in _definitions(file)}
    return api


def _definitions(file):
    yield from _types(file.message_type, file.enum_type)
    for service in file.service:
        for method in service.method:
            request = "stream " * method.client_streaming + method.input_type
            yield f"{service.name}.{method.name}({request}): {'stream ' * method.server_streaming}{method.output_type}"


def _types(messages, enums):
    for enum in enums:
        yield from (f"{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        yield message.name
        for entry in message.field:
            oneof = f" in {message.oneof_decl[entry.oneof_index].name}" if entry.HasField("oneof_index") else ""
            kind = f"{entry.Label.Name(entry.label)} {entry.type_name or entry.Type.Name(entry.type)}"
            yield f"{message.name}.{entry.name} = {entry.number}: {kind}{oneof}"
        yield from (f"{message.name}.{fact}" for fact in _types(message.nested_type, message.enum_type))


def pickled_errors():
    """One of each public class, by its name, and a `RoundTimeout` with its flag set."""
    kinds = {name: getattr(averager_client, name) for name in averager_client.__all__}
    errors = [(name, kind("why")) for name, kind in kinds.items() if _is_error(kind)]
    errors.append(("RoundTimeout", averager_client.RoundTimeout("why", maybe_counted=True)))
    return [(name, error.args, vars(error), pickle.dumps(error)) for name, error in errors]


def pickled_refusal():
    """What a call really raises may be of a subclass, which a pickle names."""
    with averager_client.Averager(min_trainers=1) as alone:
        try:
            alone.average([torch.ones(1)], weight=0)
        except averager_client.ConfigError as error:
            return "ConfigError", error.args, vars(error), pickle.dumps(error)
    raise AssertionError("a round without weight took place")


def _is_error(kind):
    return inspect.isclass(kind) and issubclass(kind, Exception)
