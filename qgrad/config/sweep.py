"""The table that ends a sweep. Jobs may run in other processes or on other machines, so they report through files."""

import json
import secrets
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from qgrad.common.files import replacing
from qgrad.common.tables import format_table
from qgrad.errors import SettingError
from qgrad.training.console import format_score
from qgrad.training.machine import ranks
from qgrad.training.records.folder import claimed

_NOTES = ".jobs"


class Abort(BaseException):
    """Carries an error past Hydra, which would print a line of its own, or for a callback only warn and go on."""


@dataclass
class _Sweep:
    folder: Path
    earlier: bytes | None = None
    """The multirun.yaml that Hydra is about to overwrite."""
    claim: ExitStack = field(default_factory=ExitStack)
    mark: str = field(default_factory=lambda: secrets.token_hex(6))
    """The name of a file among the notes. While it is there, nobody has cleared them."""

    def begin(self) -> None:
        self.claim.enter_context(claimed(self.folder, ".sweep.lock"))
        shutil.rmtree(self.folder / _NOTES, ignore_errors=True)
        (self.folder / _NOTES).mkdir(parents=True)
        (self.folder / _NOTES / self.mark).touch()


_started: list[_Sweep] = []


def scratch_folder(sweep: Path) -> Path:
    """Where the jobs of a sweep may leave files for each other. It goes when the sweep ends."""
    return sweep / _NOTES


class SweepStart(Callback):
    """Learns the sweep's folder from Hydra, and keeps other sweeps out of it."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        sweep = _Sweep(Path(config.hydra.sweep.dir).resolve())
        try:
            ranks.on_first(sweep.begin)
        except (SettingError, OSError) as error:
            sweep.claim.close()
            raise Abort(error) from None
        _started.append(sweep)
        with suppress(FileNotFoundError):
            sweep.earlier = (sweep.folder / "multirun.yaml").read_bytes()


class JobNote:
    """One job's row of the table."""

    def __init__(self, sweep: Path, number: int, overrides: list[str]) -> None:
        self._path, self._job = sweep / _NOTES / f"{number}.json", {"job": int(number), "overrides": overrides}
        self.is_refused = False
        """Whether its folder belongs to another run."""
        self.write({"status": "interrupted"})  # what a killed job leaves behind

    def move_to(self, folder: Path) -> None:
        """Say which folder the job has."""
        self._job["folder"] = folder.name
        self.write({"status": "interrupted"})

    def write(self, summary: Mapping[str, Any]) -> bool:
        """Say how the job stands. False if nobody will read it."""
        if ranks.index():
            return True
        with suppress(OSError):
            with replacing(self._path) as draft:
                draft.write_text(json.dumps({**summary, **self._job, "is_refused": self.is_refused}), encoding="utf-8")
            return True
        return False


@contextmanager
def summing_up() -> Iterator[list[bool]]:
    """However a sweep inside ends, print its table. The list that is yielded then says whether it went well."""
    went_well: list[bool] = []
    try:
        yield went_well
    finally:
        while _started:
            sweep = _started.pop()
            with sweep.claim:
                if not ranks.index():
                    went_well.append(_sum_up(sweep))
                elif sweep.earlier is None and not any(path.is_dir() for path in sweep.folder.iterdir()):
                    shutil.rmtree(sweep.folder)  # Hydra made it under this rank's own time


def _sum_up(sweep: _Sweep) -> bool:
    folder = sweep.folder
    if not (folder / _NOTES / sweep.mark).exists():  # a second sweep gets in where the file system has no locks
        print(
            f"error: Something else has cleared {folder / _NOTES}, so how the jobs ended is not known here. "
            "`qgrad report` reads it from their folders.",
            file=sys.stderr,
        )
        return False
    notes = [json.loads(path.read_bytes()) for path in (folder / _NOTES).glob("*.json")]
    shutil.rmtree(folder / _NOTES, ignore_errors=True)
    if notes:
        print(describe_sweep(sorted(notes, key=lambda note: note["job"]), folder), flush=True)
    if sweep.earlier is not None and (not notes or any(note["is_refused"] for note in notes)):
        with replacing(folder / "multirun.yaml") as draft:
            draft.write_bytes(sweep.earlier)
    return all(note["status"] in ("finished", "diverged") for note in notes)


def describe_sweep(notes: list[dict[str, Any]], folder: Path) -> str:
    """Each job with the overrides that set it apart, its status and its validation scores."""
    shared = set.intersection(*(set(note["overrides"]) for note in notes))
    scores = sorted(
        {key for note in notes for key in note if key.startswith("val/")}, key=lambda k: (k == "val/loss", k)
    )
    if not any(note.get("step") for note in notes):  # nothing was trained, so this is the figure that papers give
        scores += ["test/perplexity"] * ("val/perplexity" in scores)
    rows, has_moved = [], any(note.get("folder", str(note["job"])) != str(note["job"]) for note in notes)
    for note in notes:
        own, ratio = " ".join(o for o in note["overrides"] if o not in shared), note.get("compression/ratio")
        figures = [format_score(key, note.get(key) if note["status"] == "finished" else None) for key in scores]
        rows.append(
            (
                note["job"],
                *[note.get("folder")] * has_moved,
                own or None,
                note["status"],
                *figures,
                ratio and f"{ratio:.2f}",
            )
        )
    statuses = [note["status"] for note in notes]
    lines = ["", format_table(("job", *["folder"] * has_moved, "overrides", "status", *scores, "ratio"), rows), ""]
    lines += [f"Job {note['job']}: {note['error']}" for note in notes if "error" in note]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    return "\n".join([*lines, f"{counts}. Sweep folder: {folder}"])
