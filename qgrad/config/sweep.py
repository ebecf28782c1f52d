"""The table that ends a sweep. Jobs may run in other processes or on other machines, so they report through files."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from qgrad.common.files import replacing
from qgrad.common.tables import format_table
from qgrad.training.console import format_score
from qgrad.training.machine import ranks

_NOTES = ".jobs"
_started: list[tuple[Path, bytes | None]] = []
"""The folder of the sweep under way, and the multirun.yaml that Hydra is about to overwrite there."""


def scratch_folder(sweep: Path) -> Path:
    """Where the jobs of a sweep may leave files for each other. It goes when the sweep ends."""
    return sweep / _NOTES


class SweepStart(Callback):
    """Learns the sweep's folder from Hydra."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        folder = Path(config.hydra.sweep.dir).resolve()
        _started.append(
            (folder, (folder / "multirun.yaml").read_bytes() if (folder / "multirun.yaml").exists() else None)
        )
        if not ranks.index():
            shutil.rmtree(folder / _NOTES, ignore_errors=True)
            (folder / _NOTES).mkdir(parents=True)


class JobNote:
    """One job's row of the table."""

    def __init__(self, sweep: Path, number: int, overrides: list[str]) -> None:
        self._path, self._job = sweep / _NOTES / f"{number}.json", {"job": int(number), "overrides": overrides}
        self.is_refused = False
        """Whether its folder belongs to another run."""
        self.write({"status": "interrupted"})  # what a killed job leaves behind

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
def summing_up() -> Iterator[list[int]]:
    """However a sweep inside ends, print its table. The list that is yielded then holds the jobs that failed."""
    failures: list[int] = []
    try:
        yield failures
    finally:
        while _started:
            folder, earlier = _started.pop()
            if ranks.index():
                if earlier is None and not any(path.is_dir() for path in folder.iterdir()):
                    shutil.rmtree(folder)  # Hydra made it under this rank's own time
                continue
            notes = [json.loads(path.read_bytes()) for path in (folder / _NOTES).glob("*.json")]
            shutil.rmtree(folder / _NOTES, ignore_errors=True)
            if earlier is not None and (not notes or any(note["is_refused"] for note in notes)):
                (folder / "multirun.yaml").write_bytes(earlier)
            failures += [note["job"] for note in notes if note["status"] not in ("finished", "diverged")]
            if notes:
                print(describe_sweep(sorted(notes, key=lambda note: note["job"]), folder), flush=True)


def describe_sweep(notes: list[dict[str, Any]], folder: Path) -> str:
    """Each job with the overrides that set it apart, its status and its validation scores."""
    shared = set.intersection(*(set(note["overrides"]) for note in notes))
    scores = sorted(
        {key for note in notes for key in note if key.startswith("val/")}, key=lambda k: (k == "val/loss", k)
    )
    rows = []
    for note in notes:
        own, ratio = " ".join(o for o in note["overrides"] if o not in shared), note.get("compression/ratio")
        figures = [format_score(key, note.get(key) if note["status"] == "finished" else None) for key in scores]
        rows.append((note["job"], own or None, note["status"], *figures, ratio and f"{ratio:.2f}"))
    statuses = [note["status"] for note in notes]
    lines = ["", format_table(("job", "overrides", "status", *scores, "ratio"), rows), ""]
    lines += [f"Job {note['job']}: {note['error']}" for note in notes if "error" in note]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    return "\n".join([*lines, f"{counts}. Sweep folder: {folder}"])
