"""Finds and reads run folders."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from qgrad.analysis.records import Record, Rows, Unreadable, check_version, checked_summary, flat_config, parse_rows
from qgrad.errors import SettingError
from qgrad.limits import check_yaml
from qgrad.run_format import SITES_BY_STEP, with_order

_FILES = {"config.yaml", "run.json", "metrics.jsonl", "summary.json"}


class FolderRecord(Record):
    """A run in a folder."""

    def history(self) -> Rows:
        rows = parse_rows(_content(self.location, "metrics.jsonl"), "metrics.jsonl", may_be_torn=True)
        if not all(isinstance(row.get("step"), int) for row in rows):
            raise Unreadable("metrics.jsonl has a row without a step.")
        return rows

    def sites_file(self) -> bytes:
        return _content(self.location, "sites.jsonl")

    def site_history_file(self) -> bytes | None:
        return _content(self.location, SITES_BY_STEP) if Path(self.location, SITES_BY_STEP).exists() else None


def read_folders(root: str | os.PathLike[str]) -> list[Record]:
    """The runs in and under `root`, with job 2 before job 10."""
    path = Path(root).expanduser()
    if not path.is_dir():
        problem = "is a file" if path.exists() else "does not exist"
        raise SettingError(f"{path} {problem}. Name a run's or a sweep's folder, or wandb:ENTITY/PROJECT.")
    records = [read_folder(folder) for folder in _run_folders(str(path.resolve()), set())]
    if not records:
        raise SettingError(f"There is no run in or under {path}. A run's folder has a run.json and a summary.json.")
    return records


def _run_folders(folder: str, seen: set[str], is_job: bool = False) -> Iterator[str]:
    if folder in seen:  # through a link
        return
    seen.add(folder)
    try:
        entries = list(os.scandir(folder))
    except OSError:
        yield folder  # it may be a run, and reading it says what is wrong
        return
    names = {entry.name for entry in entries}
    # Other programs write a config.yaml too, so outside a sweep one file is not enough.
    if len(names & _FILES) >= (1 if is_job or "run.json" in names else 2):
        yield folder
    below = [entry for entry in entries if entry.is_dir() and entry.name[0] != "." and entry.name != "wandb"]
    for entry in sorted(below, key=lambda entry: re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.name)):
        path = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
        yield from _run_folders(path, seen, "multirun.yaml" in names)


def read_folder(folder: str) -> Record:
    """The one run in `folder`."""
    record = FolderRecord(folder)
    try:
        identity = _mapping(folder, "run.json", json.loads)
        check_version(identity, "run.json")
        record.id, record.name, record.group = (identity.get(key) for key in ("id", "name", "group"))
        record.config = flat_config(with_order(_mapping(folder, "config.yaml", _parse_yaml)))
        record.summary = checked_summary(_mapping(folder, "summary.json", json.loads), "summary.json")
    except Unreadable as reason:
        record.give_up(reason)
    return record


def _content(folder: str, name: str) -> bytes:
    try:
        with open(os.path.join(folder, name), "rb") as file:
            return file.read()
    except OSError as error:
        raise Unreadable(f"{name} cannot be read: {error.strerror}.") from None


def _mapping(folder: str, name: str, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    try:
        content = parse(_content(folder, name))
    except SettingError as beyond:
        raise Unreadable(str(beyond)) from None
    except (ValueError, RecursionError, yaml.YAMLError):
        content = None
    if not isinstance(content, dict):
        raise Unreadable(f"{name} is damaged.")
    return content


@functools.lru_cache(maxsize=2048)
def _parse_yaml(text: bytes) -> Any:
    """Parsing is most of the cost of loading, and a sweep's configs share most sections, so each is parsed once."""
    with suppress(yaml.YAMLError):  # a section may refer to another's anchor
        sections = [section for section in re.split(rb"(?m)^(?=\w+:\s)", text) if section]
        if len(sections) > 1:
            parts = [_parse_yaml(section) for section in sections]
            if all(isinstance(part, dict) for part in parts):
                return {key: value for part in parts for key, value in part.items()}
        elif nested := re.fullmatch(rb"(\w+:\n)((?:  .*\n)+)", text):
            return dict.fromkeys(_parse_yaml(nested[1]), _parse_yaml(re.sub(rb"(?m)^  ", b"", nested[2])))
    check_yaml("config.yaml", text)
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
