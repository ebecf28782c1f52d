"""Describes qgrad's command line and records as plain data, and tells what a later description has lost."""

import contextlib
import io
import json
import re

import yaml

import qgrad
import qgrad.cli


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


def flags(commands):
    """The flags of each command."""
    return {name: sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", printed_by(name, "--help")))) for name in commands}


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
