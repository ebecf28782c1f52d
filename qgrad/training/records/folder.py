"""A run's folder: whose it is, how far that run came, and its own record of the figures."""

import io
import json
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import torch
import yaml

from qgrad.common.files import replacing
from qgrad.common.overrides import path_override
from qgrad.errors import SettingError, within
from qgrad.kernels.backends import backend
from qgrad.limits import check_yaml
from qgrad.run_format import FORMAT_VERSION, INCIDENTAL, SITES_BY_STEP, outdated, with_defaults
from qgrad.training.machine import ranks
from qgrad.training.machine.devices import card_name
from qgrad.training.records import site_history
from qgrad.training.records.checkpoints import checkpoints_in, progress_in
from qgrad.training.records.logs import Logger, Row, Run

# What may also differ when a run is continued in a new folder.
_LENGTH = ("trainer.epochs", "trainer.max_steps")
_FREE = tuple(
    f"trainer.{name}"
    for name in (
        *("resume", "measure_every", "compare_every", "validate_every", "save_packed", "export_integers"),
        *("device", "threads", "deterministic", "cuda_graph"),
    )
)


class FolderTaken(SettingError):
    """The folder belongs to another run, or another process is at work in it."""


def has_begun(folder: Path) -> bool:
    """Whether `folder` holds a run, other than one that failed before there was anything to lose."""
    if not (folder / "config.yaml").exists():
        return False
    summary = _read(folder / "summary.json") if (folder / "summary.json").exists() else {}
    return summary.get("status") != "failed" or bool(summary.get("step") or checkpoints_in(folder))


def final_summary(folder: Path, config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The summary, if the run in `folder` has come to its end. Raises if the folder is another config's."""
    if not has_begun(folder):
        return None
    summary = _read(folder / "summary.json") if (folder / "summary.json").exists() else {}
    if changes := _differences(_read(folder / "config.yaml"), config, INCIDENTAL):
        raise FolderTaken(
            f"{folder} holds a run with another config, and is left as it is: {changes}. Choose another "
            "hydra.run.dir or hydra.sweep.dir."
        )
    return summary if summary.get("status") in ("finished", "diverged") else None


@contextmanager
def claimed(folder: Path, name: str = ".lock") -> Iterator[None]:
    """Keep other processes out of `folder`. The system frees it when this one dies."""
    lock = filelock.FileLock(folder / name, timeout=0)
    try:
        with suppress(NotImplementedError):  # some cluster file systems have no locks
            lock.acquire()
    except filelock.Timeout:
        raise FolderTaken(f"Another process is running in {folder}. Wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        lock.release()


class FolderLogger(Logger):
    """Writes config.yaml, run.json, metrics.jsonl, the tables of sites and summary.json, or goes on with them.

    Attributes:
        earlier: The rows up to the checkpoint that the run goes on from.
    """

    def __init__(self, run: Run, resume: str | None = None, device: torch.device | None = None) -> None:
        self._folder = folder = run.folder
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / "config.yaml").exists():
            taken = [*checkpoints_in(folder), *(folder / name for name in ("metrics.jsonl", "model.pt"))]
            if found := [path.name for path in taken if path.exists()]:
                raise SettingError(f"{folder} has a {found[0]} but no config.yaml. Choose another folder.")
        source = folder
        if resume is not None and not (checkpoints_in(folder) and (folder / "run.json").exists()):
            source = Path(resume).expanduser()
            with within("trainer.resume"):
                _check_source(source, run.config)
        files = checkpoints_in(source)
        if source != folder and (left := [path for path in checkpoints_in(folder) if source / path.name not in files]):
            raise SettingError(f"{left[0]} is left from another attempt. Move it away, or choose another folder.")
        self.step, logged = progress_in(source)
        self.earlier = _rows_until(source / "metrics.jsonl", self.step)
        if (kept := self.earlier[-1]["step"] if self.earlier else 0) < logged:
            warnings.warn(
                f"{source / 'metrics.jsonl'} lacks the rows of steps {kept + 1} to {logged}, which the checkpoint "
                "cannot bring back. The run goes on without them. For whole curves, train it again in a new folder.",
                stacklevel=1,
            )
        if files:
            _check_machine(_read(source / "run.json"), device)
            for change in outdated(dict(_flattened(_read(source / "config.yaml")))):
                warnings.warn(
                    f"The run began under another release, and differs in {change}. It goes on with the new ones. "
                    "For one format throughout, train it again in a new folder.",
                    stacklevel=1,
                )

        for draft in folder.glob(".*.tmp"):  # a killed process leaves them
            draft.unlink()
        if source != folder or not files:
            _write(folder / "config.yaml", yaml.safe_dump(run.config, sort_keys=False))
        _write(folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in self.earlier))
        site_history.keep_until(self.step, source, folder)
        if source != folder:
            for file in [*files, *source.glob("model_*.pt")]:
                with replacing(folder / file.name) as draft:
                    shutil.copyfile(file, draft)
        if source != folder or not files:  # last, since it marks a copy as complete
            record = {"format_version": FORMAT_VERSION, "id": run.id, "name": run.name, "group": run.group}
            _write(folder / "run.json", json.dumps(record | _machine(device), indent=2) + "\n")
        self._write_summary({"status": "interrupted"})  # what a killed process leaves behind
        self._metrics = (folder / "metrics.jsonl").open("ab", buffering=0)
        self._sites = (folder / SITES_BY_STEP).open("ab", buffering=0)

    def log(self, row: Row) -> None:
        _append(self._metrics, (json.dumps(row) + "\n").encode())

    def log_sites(self, step: int, epoch: int, sites: list[dict[str, Any]]) -> None:
        _append(self._sites, site_history.line_of(step, epoch, sites))

    def flush(self) -> None:
        for file in (self._metrics, self._sites):
            with _writing(Path(file.name)):
                os.fsync(file.fileno())

    def finish(self, summary: Row, sites: list[dict[str, Any]]) -> None:
        self._metrics.close()
        self._sites.close()
        _write(self._folder / "sites.jsonl", "".join(json.dumps(row) + "\n" for row in sites))
        self._write_summary(summary)

    def _write_summary(self, summary: Row) -> None:
        _write(
            self._folder / "summary.json", json.dumps({"format_version": FORMAT_VERSION, **summary}, indent=2) + "\n"
        )


def record_products(products: list[dict[str, Any]], folder: Path) -> None:
    """Add each matmul's carrier to the run.json in `folder`, if it has one."""
    if (path := folder / "run.json").exists() and (record := _read(path)).get("products", []) != products:
        _write(path, json.dumps(record | {"products": products}, indent=2) + "\n")


def run_id(folder: Path, config: Mapping[str, Any]) -> str:
    """The id of the run that has begun in `folder` with this config, or a new one."""
    if (folder / "run.json").exists() and not _differences(_read(folder / "config.yaml"), config, INCIDENTAL):
        return _read(folder / "run.json")["id"]
    # W&B's sweep agent awaits its run under an id of its own choice.
    return (os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID")) or secrets.token_hex(6)


def _check_source(source: Path, config: Mapping[str, Any]) -> None:
    files = checkpoints_in(source)
    if not files:
        raise SettingError(f"{source} is not a run folder with a checkpoint.pt.")
    # A later phase rests on where the first one ended.
    free = (*INCIDENTAL, *_FREE, *(_LENGTH if len(files) == 1 else ()))
    if changes := _differences(_read(source / "config.yaml"), config, free):
        raise SettingError(
            f"The run in {source} has another config: {changes}. Repeat its overrides; to take only its weights, "
            f"use {path_override('method.checkpoint', source)}."
        )


def _machine(device: torch.device | None) -> dict[str, Any]:
    """A job that could not be built has no device."""
    return {
        "ranks": ranks.count(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "device": None if device is None else str(device),
        "device_name": None if device is None else card_name(device),
        "backend": None if device is None else backend(device),
    }


def _check_machine(record: Mapping[str, Any], device: torch.device | None) -> None:
    now = _machine(device)
    if record["ranks"] != now["ranks"]:
        raise SettingError(f"The run began on {record['ranks']} ranks, and cannot go on with {now['ranks']}.")
    pairs = {key: (record[key], now[key]) for key in ("threads", "torch")}
    if record.get("device") and now["device"]:  # older files do not say
        # Another card of the same model computes the same, whatever its index.
        kinds = [machine["device_name"] or machine["device"].partition(":")[0] for machine in (record, now)]
        pairs["device"] = kinds[0], kinds[1]
    for key, (before, after) in pairs.items():
        if before != after:
            warnings.warn(
                f"The run began with {key} {before} and goes on with {after}, so its last bits may differ "
                "from an unbroken run's.",
                stacklevel=1,
            )


def _rows_until(path: Path, step: int) -> list[dict[str, Any]]:
    """Later rows will be made again, and the last may be torn."""
    rows: list[dict[str, Any]] = []
    lines = path.read_bytes().splitlines() if step and path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not (isinstance(row, dict) and isinstance(row.get("step"), int)):
            if number == len(lines):
                break
            raise SettingError(f"{path}, line {number} is damaged. Mend or remove that line.")
        if row["step"] > step:
            break
        rows.append(row)
    return rows


def _flattened(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(node, Mapping):
        yield key, node
        return
    if key in ("policy.rules", "updates.groups"):  # the first match wins
        yield f"the order of {key}", list(node)
    for name, child in node.items():
        yield from _flattened(child, f"{key}.{name}".lstrip("."))


def _differences(stored: Mapping[str, Any], given: Mapping[str, Any], ignored: tuple[str, ...]) -> str:
    as_stored = yaml.safe_load(yaml.safe_dump(dict(given), sort_keys=False))
    old, new = (dict(_flattened(with_defaults(config))) for config in (stored, as_stored))
    keys = [key for key in old | new if key not in ignored and key.partition(".")[0] not in ignored]
    changed = [key for key in keys if old.get(key, "unset") != new.get(key, "unset")]
    shown = [f"{key} is {old.get(key, 'unset')} there and {new.get(key, 'unset')} here" for key in changed[:4]]
    return "; ".join(shown) + (f"; and {len(changed) - 4} more" if len(changed) > 4 else "")


def read_record(path: Path) -> dict[str, Any]:
    """A run's config.yaml, run.json or summary.json."""
    return _read(path)


def identity_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """A value that is equal for the configs of one and the same run."""
    flat = _flattened(with_defaults(yaml.safe_load(yaml.safe_dump(dict(config), sort_keys=False))))
    return {key: value for key, value in flat if key not in INCIDENTAL and key.partition(".")[0] not in INCIDENTAL}


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".yaml":
            check_yaml("It", path.read_bytes())
        content = (yaml.safe_load if path.suffix == ".yaml" else json.loads)(path.read_bytes())
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise SettingError(f"{path} cannot be read: {error}") from None
    if not isinstance(content, dict):
        raise SettingError(f"{path} is not a file of a qgrad run.")
    if content.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise SettingError(f"{path} has format version {content['format_version']}. Upgrade qgrad to read it.")
    return content


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _append(file: io.FileIO, line: bytes) -> None:
    with _writing(Path(file.name)):
        while line:
            line = line[file.write(line) :]


def _write(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
