"""Describes what programs can use of qgrad as plain data, and tells what a later description has lost."""

import contextlib
import importlib
import inspect
import io
import json
import re

import torch
import yaml

import qgrad
import qgrad.cli

MODULES = ("qgrad", "qgrad.nn", "qgrad.tasks", "qgrad.training", "qgrad.analysis")
COMMANDS = ("sites", "report", "formats")
REQUIRED, OPAQUE = "<required>", "<object>"
_TORCH_ATTRIBUTES = {"training", "defaults", "state", "param_groups"}


def public_names():
    """The parameters of each public function, class and method, by dotted name. None marks any other attribute."""
    described, seen = {}, set()
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            described[path] = parameters_of(value)
            if inspect.isclass(value) and value not in seen:
                described |= members_of(path, value)
            seen.add(value)
    for path, instance in _instances().items():
        described |= members_of(path, type(instance), set(vars(instance)) - _TORCH_ATTRIBUTES)
    return described


def _instances():
    """Objects whose class has no public name, or that set their attributes as they are made."""
    model = torch.nn.Linear(1, 1)
    optimizer = qgrad.quantize_optimizer(torch.optim.SGD(model.parameters()))
    return {
        "qgrad.quantize_optimizer()": optimizer,
        "qgrad.coverage()": qgrad.coverage(model),
        "qgrad.compress_saved": qgrad.compress_saved("int8"),
        "qgrad.LossScaler": qgrad.LossScaler(optimizer),
        "qgrad.Quantizer": qgrad.Quantizer(),
        "qgrad.nn.Observer": qgrad.nn.Observer(),
    }


def members_of(path, cls, attributes=()):
    """The public members that `cls` has from qgrad, rather than from torch or Python."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("qgrad")]
    names = {*attributes, *(name for base in own for name in (*vars(base), *inspect.get_annotations(base)))}
    public = [name for name in sorted(names) if not name.startswith("_") or name == "__call__"]
    members = {name: getattr(cls, name, None) for name in public}
    return {
        f"{path}.{name}": parameters_of(member) if inspect.isroutine(member) else None
        for name, member in members.items()
    }


def parameters_of(function):
    """The name, kind and default of each. None for a constructor that is not qgrad's."""
    if inspect.isclass(function):
        maker = next(base for base in function.__mro__ if "__init__" in vars(base))
        if not maker.__module__.startswith("qgrad"):
            return None
    parameters = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name.lower(), _default_of(each)] for each in parameters if each.name != "self"]


def _default_of(parameter):
    if parameter.default is parameter.empty:
        return REQUIRED
    try:
        return json.loads(json.dumps(parameter.default))
    except TypeError:
        return OPAQUE


def broken_calls(released, current):
    """Why a program written for the `released` public names could fail on the `current` ones."""
    problems = []
    for path, parameters in released.items():
        if path not in current:
            problems.append(f"{path} is gone")
        elif parameters is not None:
            problems += [f"{path}: {problem}" for problem in _broken_parameters(parameters, current[path] or [])]
    return problems


def _broken_parameters(released, current):
    now = {name: (at, kind, default) for at, (name, kind, default) in enumerate(current)}
    for at, (name, kind, default) in enumerate(released):
        if name not in now:
            yield f"{name} is gone"
            continue
        new_at, new_kind, new_default = now.pop(name)
        if new_kind != kind:
            yield f"{name} was {kind} and is {new_kind}"
        elif new_at != at and "positional" in kind:
            yield f"{name} has moved"
        if default != REQUIRED and new_default != default:
            yield f"the default of {name} was {default} and is {new_default}"
    for name, (_, kind, default) in now.items():
        if default == REQUIRED and not kind.startswith("var"):
            yield f"{name} is new and has no default"


def printed_by(*arguments):
    """The output of a command line that must succeed."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            status = qgrad.cli.main(arguments)
        except SystemExit as ending:  # as after --help
            status = ending.code
    assert status == 0, arguments
    return output.getvalue()


def choices():
    """The choices of each config group."""
    listing = printed_by("--help").partition("== Groups")[2].partition("== Settings")[0]
    return {group: names.split(", ") for group, names in re.findall(r"(?m)^([\w/]+): (.+)$", listing)}


def flags():
    """The flags of each command."""
    return {name: sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", printed_by(name, "--help")))) for name in COMMANDS}


def config_of(overrides):
    """The config that a command line composes."""
    return yaml.safe_load(printed_by("--cfg", "job", *overrides))


def leaves(node, path=""):
    """A config's values by dotted key. An empty mapping is a value, as it too can be added or lost."""
    if not isinstance(node, dict) or not node:
        return {path: node}
    parts = [leaves(child, f"{path}.{name}".lstrip(".")) for name, child in node.items()]
    return {key: value for part in parts for key, value in part.items()}


def keys_in(folder):
    """The keys in each of a run's records."""
    keys = {name: sorted(json.loads((folder / name).read_text())) for name in ("summary.json", "run.json")}
    for name in ("metrics.jsonl", "sites.jsonl"):
        keys[name] = sorted({key for line in (folder / name).read_text().splitlines() for key in json.loads(line)})
    return keys


def columns_of(source):
    """The columns of each DataFrame of `qgrad.analysis`."""
    runs = qgrad.analysis.load_runs(source)
    frames = {"load_runs": runs, "aggregate": qgrad.analysis.aggregate(runs)}
    frames |= {name: getattr(qgrad.analysis, name)(source) for name in ("load_history", "load_sites")}
    # The settings are the same in all, and are frozen as config keys.
    return {name: [key for key in frame if "." not in key or name == "load_runs"] for name, frame in frames.items()}


def missing(released, current):
    """For two mappings to lists of names, the `released` names that are gone."""
    return [f"{key}: {name}" for key, names in released.items() for name in names if name not in current.get(key, ())]
