"""One logged run, wherever it is kept."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from qgrad.run_format import FORMAT_VERSION, SITES_BY_STEP, SITES_BY_STEP_VERSION, with_defaults

STATUSES = ("finished", "diverged", "failed", "interrupted", "unreadable")
Rows = list[dict[str, Any]]


class Unreadable(Exception):
    """A run's record is damaged, or is in a format that this version does not know."""


@dataclass
class Record:
    """A run's identity, flat config and summary. Its history and sites are read when asked for."""

    location: str
    id: str | None = None
    name: str | None = None
    group: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)

    def history(self) -> Rows:
        """Every logged row. Raises `Unreadable`."""
        raise NotImplementedError

    def sites(self) -> Rows:
        """The table of sites. Raises `Unreadable`."""
        if "step" not in self.summary:
            return []  # killed or under way; a table that is there is an earlier attempt's
        return parse_rows(self.sites_file(), "sites.jsonl")

    def sites_file(self) -> bytes:
        """The content of sites.jsonl."""
        raise NotImplementedError

    def sites_by_step(self) -> Rows | None:
        """The table of each measured or compared step; None if the run has kept none. Raises `Unreadable`."""
        if (content := self.site_history_file()) is None:
            return None
        rows = []
        for table in parse_rows(content, SITES_BY_STEP, may_be_torn=True):
            check_version(table, SITES_BY_STEP, SITES_BY_STEP_VERSION)
            try:
                when = {"step": int(table["step"]), "epoch": int(table["epoch"])}
                rows += [when | dict(zip(table["columns"], row, strict=True)) for row in table["rows"]]
            except (KeyError, TypeError, ValueError):
                raise Unreadable(f"{SITES_BY_STEP} is damaged at step {table.get('step')}.") from None
        return rows

    def site_history_file(self) -> bytes | None:
        """The content of sites_by_step.jsonl, if there is one."""
        raise NotImplementedError

    def give_up(self, reason: Unreadable) -> None:
        """Keep what is known of the run, but none of its figures."""
        self.summary = {"status": "unreadable", "error": str(reason)}


def parse_rows(content: bytes, name: str, may_be_torn: bool = False) -> Rows:
    """The rows of a JSON Lines file."""
    lines, rows = content.rstrip().splitlines(), []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if isinstance(row, dict):
            rows.append(row)
        elif line.strip() and not (may_be_torn and number == len(lines)):
            raise Unreadable(f"{name}, line {number} is damaged.")
    return rows


def check_version(content: Mapping[str, Any], what: str, version: int = FORMAT_VERSION) -> None:
    """Raise unless `content` is in the format that this version writes."""
    if "format_version" not in content:
        raise Unreadable(f"{what} has no format_version.")
    if content["format_version"] != version:
        raise Unreadable(f"{what} has format version {content['format_version']}. Upgrade qgrad to read it.")


def checked_summary(summary: Mapping[str, Any], what: str) -> dict[str, Any]:
    """`summary` without its version. Raises unless that and its status are known."""
    check_version(summary, what)
    if summary.get("status") not in STATUSES[:-1]:
        raise Unreadable(f"{what} has the unknown status {summary.get('status')!r}.")
    return {key: value for key, value in summary.items() if key != "format_version"}


def flat_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys and their values, defaults for newer keys among them. Lists become tuples, which pandas can group."""
    return dict(_flattened(with_defaults(config)))


def _flattened(node: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _frozen(value)


def _frozen(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)  # as W&B gives it back
    if isinstance(value, dict):
        return tuple(sorted((str(key), _frozen(item)) for key, item in value.items()))
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
