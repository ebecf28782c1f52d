"""Writes sites_by_step.jsonl. It can grow large, so it is never held in memory."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qgrad.common.files import replacing
from qgrad.errors import SettingError
from qgrad.run_format import SITES_BY_STEP, SITES_BY_STEP_VERSION


def line_of(step: int, epoch: int, sites: list[dict[str, Any]]) -> bytes:
    """A step's whole table is one line, so that a torn write cannot leave a part of it."""
    table = {"columns": list(sites[0]), "rows": [list(row.values()) for row in sites]}
    content = {"format_version": SITES_BY_STEP_VERSION, "step": step, "epoch": epoch} | table
    return json.dumps(content, separators=(",", ":")).encode() + b"\n"


def tables_in(folder: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Each whole line of the folder's file, with its content. An older run has no such file."""
    if not (path := folder / SITES_BY_STEP).exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                table = json.loads(line) if line.endswith(b"\n") else None
            except (ValueError, RecursionError):
                table = None
            if not (isinstance(table, dict) and isinstance(table.get("step"), int)):
                if not file.read(1):
                    return
                raise SettingError(f"{path}, line {number} is damaged. Mend or remove that line.")
            if table.get("format_version") != SITES_BY_STEP_VERSION:
                raise SettingError(
                    f"{path} has format version {table.get('format_version')}. Upgrade qgrad to read it."
                )
            yield line, table


def keep_until(step: int, source: Path, folder: Path) -> None:
    """Give `folder` the lines of `source` up to the checkpoint at `step`. Later ones will be made again."""
    with replacing(folder / SITES_BY_STEP) as draft, draft.open("wb") as file:
        for line, table in tables_in(source) if step else ():
            if table["step"] > step:
                break
            file.write(line)
