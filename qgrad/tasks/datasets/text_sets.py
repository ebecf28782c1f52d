"""GLUE and IMDB, through Hugging Face's `datasets`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from qgrad.common.extras import text_extra
from qgrad.errors import SettingError, check_choice, check_number
from qgrad.registry import register
from qgrad.tasks.data import Data, limited
from qgrad.tasks.datasets.downloads import explaining, in_one_line
from qgrad.tasks.datasets.sentences import Sentences, check_tokenizer
from qgrad.tasks.objectives import BinaryClassification, Classification, Objective, Regression
from qgrad.tasks.preprocessing import Tokens

REPOSITORIES = {"glue": "nyu-mll/glue", "imdb": "stanfordnlp/imdb"}


class _Task(NamedTuple):
    subset: str
    texts: tuple[str, ...]
    classes: tuple[str, ...] | None
    objective: type[Objective] = Classification
    test: str = "validation"


_PAIR, _TRIPLE = ("sentence1", "sentence2"), ("entailment", "neutral", "contradiction")
_ENTAILS = ("entailment", "not_entailment")
_GLUE = {
    "cola": _Task("cola", ("sentence",), ("unacceptable", "acceptable"), BinaryClassification),
    "sst2": _Task("sst2", ("sentence",), ("negative", "positive")),
    "mrpc": _Task("mrpc", _PAIR, ("not_equivalent", "equivalent"), BinaryClassification),
    "qqp": _Task("qqp", ("question1", "question2"), ("not_duplicate", "duplicate"), BinaryClassification),
    "stsb": _Task("stsb", _PAIR, None, Regression),
    "mnli": _Task("mnli", ("premise", "hypothesis"), _TRIPLE, test="validation_matched"),
    "mnli_mismatched": _Task("mnli", ("premise", "hypothesis"), _TRIPLE, test="validation_mismatched"),
    "qnli": _Task("qnli", ("question", "sentence"), _ENTAILS),
    "rte": _Task("rte", _PAIR, _ENTAILS),
    "wnli": _Task("wnli", _PAIR, _ENTAILS[::-1]),
}
_IMDB = _Task("plain_text", ("text",), ("neg", "pos"), test="test")


@register("data", "glue")
def glue(
    tokenizer: Any,
    task: str = "stsb",
    root: str | None = None,
    max_length: int = 128,
    val_share: float = 0.1,
    limit: int | None = None,
) -> Data:
    """A GLUE task. Its test labels are hidden, so test is its development set, and val is held out of train."""
    check_choice("task", task, _GLUE)
    return _text_set("glue", _GLUE[task], tokenizer, root, max_length, val_share, limit)


@register("data", "imdb")
def imdb(
    tokenizer: Any, root: str | None = None, max_length: int = 256, val_share: float = 0.1, limit: int | None = None
) -> Data:
    """IMDB's film reviews, from `root`, or downloaded if that is not set."""
    return _text_set("imdb", _IMDB, tokenizer, root, max_length, val_share, limit)


def _text_set(
    name: str, task: _Task, tokenizer: Any, root: str | None, max_length: int, val_share: float, limit: int | None
) -> Data:
    check_tokenizer(tokenizer, max_length, len(task.texts) > 1)
    check_number("val_share", val_share, 0, 1, ends="()")
    splits, tokens = ("train", task.test), Tokens(tokenizer, max_length, len(task.texts) > 1)
    loaded = _download(name, task, splits) if root is None else _read(Path(root).expanduser(), task, splits)
    whole, test = (
        Sentences(*_examples(f"{root or name}, split {split}", columns, task), tokens)
        for split, columns in zip(splits, loaded, strict=True)
    )
    train, val = whole.hold_out(val_share)
    return Data(
        train=train.pick(limited(torch.arange(len(train)), limit)),
        val=val,
        test=test,
        num_classes=len(task.classes) if task.classes else 1,
        classes=task.classes,
        vocabulary=len(tokenizer),
        objective=task.objective(),
        preprocessing=tokens,
    )


def _download(name: str, task: _Task, splits: Sequence[str]) -> list[dict[str, list[Any]]]:
    datasets, repository = text_extra("datasets"), REPOSITORIES[name]
    way_out = (
        f"Put the Parquet files of {task.subset} from Hugging Face's data set {repository} in a folder, and pass "
        "data.root=FOLDER."
    )
    with explaining(way_out, ValueError, datasets.exceptions.DatasetsError):
        return [split.to_dict() for split in datasets.load_dataset(repository, task.subset, split=list(splits))]


def _read(root: Path, task: _Task, splits: Sequence[str]) -> list[dict[str, list[Any]]]:
    """From a copy of the hub's repository, from one subset's files, or from what `save_to_disk` wrote."""
    datasets, parquet = text_extra("datasets"), text_extra("pyarrow.parquet")
    folder, found = root / task.subset if (root / task.subset).is_dir() else root, []
    for split in splits:
        files = sorted({*folder.glob(f"{split}-[0-9]*.parquet"), *folder.glob(f"{split}.parquet")})
        if not files and not (folder / split / "state.json").is_file():
            raise SettingError(f"root={root} has no {split}-*.parquet for {task.subset}. Unset it to download.")
        _check_shards(files)
        try:
            table = parquet.read_table(files) if files else datasets.load_from_disk(str(folder / split))
            found.append(table.to_pydict() if files else table.to_dict())
        except (OSError, ValueError) as error:
            raise SettingError(f"{folder}: {split} cannot be read ({in_one_line(error)}). Fetch it again.") from None
    return found


def _check_shards(files: Sequence[Path]) -> None:
    for file in files:
        count = file.stem.rpartition("-of-")[2]
        if count.isdigit() and int(count) != len(files):
            raise SettingError(f"{file} is one of {int(count)} files, but its folder has {len(files)} for that split.")


def _examples(place: str, columns: dict[str, list[Any]], task: _Task) -> tuple[list[tuple[str, ...]], torch.Tensor]:
    if missing := [name for name in (*task.texts, "label") if name not in columns]:
        raise SettingError(f"{place} lacks {', '.join(missing)}, so it is not of {task.subset}.")
    texts, labels = list(zip(*(columns[name] for name in task.texts), strict=True)), columns["label"]
    for row, (text, label) in enumerate(zip(texts, labels, strict=True), 1):
        fits = label in range(len(task.classes)) if task.classes else isinstance(label, int | float) and 0 <= label <= 5
        if not fits or None in text:
            raise SettingError(f"{place}, row {row} has no text, or a label that {task.subset} has not: {label!r}.")
    return texts, torch.tensor(labels, dtype=torch.int64 if task.classes else torch.float32)
