"""A run's preprocessing.json, and beside it the files of its tokenizer."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from qgrad.common.files import replacing
from qgrad.errors import SettingError
from qgrad.tasks.corpora.conversations import ModelText
from qgrad.tasks.models.hugging_face import tokenizer_of
from qgrad.tasks.preprocessing import KINDS, Preprocessing, Tokens
from qgrad.tasks.trained_on import TrainedOn

FORMAT_VERSION = 1
FILE, TOKENIZER = "preprocessing.json", "tokenizer"


def describe_preprocessing(trained_on: TrainedOn) -> dict[str, Any]:
    """As plain data, without any tokenizer."""
    record, steps = _fields(trained_on), trained_on.preprocessing
    if steps is not None:
        record["preprocessing"] = {"kind": steps.kind, **_fields(steps)}
    if isinstance(steps, Tokens | ModelText):
        del record["preprocessing"]["tokenizer"]
    return record


def save_preprocessing(trained_on: TrainedOn, folder: Path) -> None:
    """Write what the run's model expects of its data."""
    record = describe_preprocessing(trained_on)
    if isinstance(steps := trained_on.preprocessing, Tokens | ModelText):
        steps.tokenizer.save_pretrained(folder / TOKENIZER)
    try:
        text = json.dumps({"format_version": FORMAT_VERSION} | record)
    except TypeError as error:
        raise SettingError(
            f"data: Its preprocessing may hold only numbers, texts and lists of them. {error}."
        ) from None
    with replacing(folder / FILE) as draft:  # last, since it vouches for the tokenizer
        draft.write_text(text + "\n", encoding="utf-8")


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def load_preprocessing(folder: Path) -> TrainedOn | None:
    """None if the run is from a release that kept none."""
    if not (path := folder / FILE).exists():
        return None
    try:
        record = json.loads(path.read_bytes())
        if (version := record.pop("format_version")) != FORMAT_VERSION:
            raise SettingError(f"{path} has format version {version}. Upgrade qgrad to read it.")
        steps = _steps(record.pop("preprocessing"), folder)
        return TrainedOn(**_frozen(record), preprocessing=steps)
    except SettingError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise SettingError(f"{path} is damaged. Remove it, and it is made again from the run's own data.") from None


def _frozen(record: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in record.items()}


def _steps(record: dict[str, Any] | None, folder: Path) -> Preprocessing | None:
    if record is None:
        return None
    if (cls := KINDS.get(kind := record.pop("kind"))) is None:
        raise SettingError(f"{folder / FILE} holds a preprocessing '{kind}'. Add the file that defines it to imports.")
    if cls in (Tokens, ModelText):
        if not (folder / TOKENIZER).is_dir():
            raise SettingError(f"{folder / TOKENIZER} is missing. Put it back, or remove {FILE} too.")
        record["tokenizer"] = tokenizer_of(str(folder / TOKENIZER))
    return cls(**_frozen(record))
