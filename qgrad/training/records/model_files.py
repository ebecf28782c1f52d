"""A run's model files, and models.json, which says how each stood when it was scored."""

import copy
import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from qgrad.codecs.coding import Coding
from qgrad.common.files import replacing
from qgrad.errors import SettingError, check_choice
from qgrad.export.packed_files import decode_in_place, read_packed
from qgrad.training.records import torch_files

FORMAT_VERSION = 1
FINAL, IN_FLOAT, AVERAGE, PACKED = "model.pt", "model_float.pt", "model_average.pt", "model.safetensors"
NOTES = "models.json"
_KEEPABLE = ("model", "float", "average", "checkpoint")


def kept_files(keep: Any, trains: bool) -> frozenset[str]:
    """The kinds of file that a value of `trainer.keep` stands for."""
    if isinstance(keep, list | tuple):
        for kind in keep:
            check_choice("keep", kind, _KEEPABLE)
        return frozenset(keep)
    check_choice("keep", keep, ("auto", "all", "none", *_KEEPABLE))
    if keep in _KEEPABLE:
        return frozenset([keep])
    return frozenset(_KEEPABLE if keep == "all" or (keep == "auto" and trains) else ())


@dataclass(frozen=True)
class ModelNote:
    """What a run's config and a `state_dict` leave open about a model.

    Attributes:
        step: With the seed, it has chosen the random bits of the scores.
        schedule_epoch: The last epoch of `policy.schedule` that had come, or 0.
        follows_config: False if the run's method has given it other quantizers than the config's.
        sites: By the name of each quantizer, what its range depends on. None if that was not recorded.
    """

    step: int = 0
    is_quantized: bool = True
    schedule_epoch: int = 0
    follows_config: bool = True
    sites: Mapping[str, str] | None = None


def save_model(model: nn.Module, path: Path) -> None:
    """Write the model's state."""
    torch_files.save({"format_version": FORMAT_VERSION, "state_dict": model.state_dict()}, path)


def save_notes(notes: Mapping[str, ModelNote], folder: Path) -> None:
    """Write the notes by the names of their files, and the place from which the config's relative paths start."""
    files = {name: dataclasses.asdict(note) for name, note in notes.items()}
    record = {"format_version": FORMAT_VERSION, "working_dir": str(Path.cwd()), "files": files}
    with replacing(folder / NOTES) as draft:
        draft.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


def load_notes(folder: Path) -> tuple[dict[str, ModelNote], Path | None]:
    """What `save_notes` wrote, if the run's release did."""
    if not (path := folder / NOTES).exists():
        return {}, None
    try:
        record = json.loads(path.read_bytes())
        if (version := record["format_version"]) == FORMAT_VERSION:
            return {name: ModelNote(**note) for name, note in record["files"].items()}, Path(record["working_dir"])
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise SettingError(f"{path} is damaged. Remove it, and the run's config stands in for it.") from None
    raise SettingError(f"{path} has format version {version}. Upgrade qgrad to read it.")


class OtherModel(SettingError):
    """The file is whole, but its tensors are not this model's."""


@dataclass(frozen=True)
class ModelFile:
    """The content of a model.pt, a plain `state_dict` or a packed file.

    Attributes:
        codings: How each tensor was packed, if any was.
    """

    path: Path
    state: Any
    codings: Mapping[str, Coding] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "ModelFile":
        """It never unpickles code."""
        if not path.is_file():
            raise SettingError(f"There is no file {path}.")
        if path.suffix == ".safetensors":
            try:
                return cls(path, *read_packed(path))
            except ValueError as error:
                raise SettingError(str(error)) from None
        if (saved := torch_files.load(path)) is None:
            raise SettingError(f"{path} is damaged, or is not a state_dict saved with torch.save.")
        if saved.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise SettingError(f"{path} has format version {saved['format_version']}. Upgrade qgrad to read it.")
        try:
            return cls(path, state := saved.get("state_dict", saved), decode_in_place(state))
        except ValueError as error:
            raise SettingError(f"{path}: {error}") from None

    def load_weights(self, model: nn.Module) -> None:
        """Load all but the ranges and histories into a float model."""
        own, state = model.state_dict(), copy.copy(self.state)  # with torch's metadata
        for key in [key for key in state if is_of_a_site(key) and key not in own]:
            del state[key]
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            raise OtherModel(f"{self.path} is for another model. {str(error).splitlines()[1].strip()[:300]}") from None


def is_of_a_site(key: str) -> bool:
    """Whether this key of a `state_dict` is one that quantizing adds."""
    return ".quantizers." in f".{key}"
