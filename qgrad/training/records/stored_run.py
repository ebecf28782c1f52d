"""A run's folder as the source of a model."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qgrad.errors import SettingError
from qgrad.run_format import with_defaults
from qgrad.training.records.checkpoints import checkpoints_in
from qgrad.training.records.folder import read_record
from qgrad.training.records.model_files import FINAL, IN_FLOAT, PACKED, ModelNote, load_notes
from qgrad.training.schedule import last_change

_PATH_KEYS = {
    "data": ("path", "val_path", "test_path", "root"),
    "model": ("name", "tokenizer"),
    "method": ("checkpoint",),
}


@dataclass(frozen=True)
class StoredRun:
    """Each of its files is read when it is first needed."""

    folder: Path

    @classmethod
    def around(cls, path: Path) -> "StoredRun | None":
        """The run whose folder is `path`, or holds the file `path`."""
        folder = path if path.is_dir() else path.parent
        return (
            cls(folder) if path.exists() and all((folder / x).is_file() for x in ("config.yaml", "run.json")) else None
        )

    @classmethod
    def at(cls, path: Path) -> "StoredRun":
        """`around`, or an error that says what is there instead."""
        if (run := cls.around(path)) is not None:
            return run
        if not path.exists():
            raise SettingError(f"{path} does not exist. Name a run's folder.")
        if jobs := sorted(file.parent for file in path.glob("*/run.json")):
            raise SettingError(f"{path} holds several runs. Name one of them, such as {jobs[0]}.")
        raise SettingError(f"{path} is neither a run's folder, with its config.yaml and run.json, nor a file in one.")

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """As it was stored, with the keys that later releases have added."""
        config = with_defaults(read_record(self.folder / "config.yaml"))
        for key in ("data", "model", "method", "quantizer", "policy", "trainer"):
            if not isinstance(config.get(key), Mapping):
                raise SettingError(f"{self.folder / 'config.yaml'} is damaged: it lacks the section '{key}'.")
        return config

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """Empty if there is none."""
        return read_record(path) if (path := self.folder / "summary.json").exists() else {}

    @functools.cached_property
    def _notes(self) -> tuple[dict[str, ModelNote], Path | None]:
        return load_notes(self.folder)

    def located_config(self) -> dict[str, Any]:
        """`config`, in which relative paths still lead to the run's files from another working directory."""
        origin, config = self._notes[1], dict(self.config)

        def located(name: Any) -> Any:
            is_there = (
                isinstance(name, str) and origin is not None and origin != Path.cwd() and (origin / name).exists()
            )
            return str(origin / name) if origin is not None and is_there else name

        for section, keys in _PATH_KEYS.items():
            config[section] = {key: located(value) if key in keys else value for key, value in config[section].items()}
        config["imports"] = [located(name) if name.endswith(".py") else name for name in config.get("imports", [])]
        return config

    def note_of(self, name: str) -> ModelNote:
        """That of a model file. For a run of an earlier release, what its config and its summary imply."""
        if name in self._notes[0]:
            return self._notes[0][name]
        if name == IN_FLOAT:
            return ModelNote(is_quantized=False)
        step, epoch = self.summary.get("step", 0), self.summary.get("epoch", 0)
        return ModelNote(step=step, schedule_epoch=last_change(self.config["policy"].get("schedule"), step, epoch))

    @property
    def is_an_evaluation(self) -> bool:
        """Whether it only scored a model, of which it has kept no copy."""
        has_ended = self.summary.get("status") == "finished"
        return self.config["method"].get("kind") == "eval" and has_ended and final_file(self.folder) is None

    def why_no_model(self) -> str:
        """For a run without a `final_file`."""
        status, source = self.summary.get("status"), self.config["method"].get("checkpoint")
        if self.is_an_evaluation and source:
            return f"The run in {self.folder} has kept no model, since it only scored that of {source}. Name that."
        if status == "diverged":
            return f"The run in {self.folder} diverged, so it has no {FINAL}."
        if status == "finished" and self.config["trainer"].get("keep") != "auto":
            return f"The run in {self.folder} has no {FINAL}. It had trainer.keep={self.config['trainer'].get('keep')}."
        if status != "finished" or checkpoints_in(self.folder):
            return f"The run in {self.folder} has not finished, so it has no {FINAL}. Resume it first."
        return f"There is no file {self.folder / FINAL}."


def final_file(folder: Path) -> Path | None:
    """The file with the last weights of the run in `folder`."""
    return next((folder / name for name in (FINAL, PACKED) if (folder / name).exists()), None)
