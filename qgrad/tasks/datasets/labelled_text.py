"""The user's own file of labelled text."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from qgrad.errors import SettingError
from qgrad.registry import register
from qgrad.tasks.data import Data, limited, shares_to_hold_out
from qgrad.tasks.datasets.labels import check_task, read_classes
from qgrad.tasks.datasets.sentences import Sentences, Texts, check_tokenizer
from qgrad.tasks.objectives import Classification, Objective, Regression
from qgrad.tasks.preprocessing import Tokens
from qgrad.tasks.readers.decoding import existing_file
from qgrad.tasks.readers.numerals import check_decimal, read_numbers
from qgrad.tasks.readers.table import Table, key_of
from qgrad.tasks.readers.table_files import read_table
from qgrad.tasks.trained_on import TrainedOn


@register("data", "labelled_text")
def labelled_text(
    tokenizer: Any,
    path: str,
    text: str = "text",
    text_pair: str | None = None,
    label: str = "label",
    task: str = "classification",
    max_length: int = 128,
    val_path: str | None = None,
    test_path: str | None = None,
    val_share: float | None = None,
    test_share: float | None = None,
    limit: int | None = None,
    columns: Sequence[str] | None = None,
    decimal: str = "auto",
    encoding: str | None = None,
    trained_on: TrainedOn | None = None,
) -> Data:
    """Texts and their labels from a CSV, TSV or JSON Lines file.

    Args:
        text, text_pair, label: The names of columns. A pair is for tasks such as entailment.
        task: "classification" or "regression".
        max_length: The tokens at which an example is cut off.
        val_path, test_path: Files of their own. A split that has none is held out of `path`, a tenth by default.
        columns: The names of all columns, for a file without a header.
        decimal: "point" or "comma", for numbers that leave it open.
    """
    check_tokenizer(tokenizer, max_length, text_pair is not None)
    check_task(task)
    check_decimal(decimal)
    if trained_on is not None:
        trained_on.check_task(task == "classification")
    tokens = Tokens(tokenizer, max_length, text_pair is not None)
    inputs = [text] if text_pair is None else [text, text_pair]
    if len(set(map(key_of, [*inputs, label]))) <= len(inputs):
        raise SettingError("text, text_pair and label must be different columns.")
    paths = {"train": path, "val": val_path, "test": test_path}
    files = {split: existing_file(name) for split, name in paths.items() if name is not None}
    if len({file.resolve() for file in files.values()}) < len(files):
        raise SettingError("path, val_path and test_path must be different files.")
    tables = [read_table(file, [*inputs, label], columns, encoding) for file in files.values()]
    texts = [_texts(table, inputs) for table in tables]
    _warn_of_copies(tables, texts)
    classes = None
    if task == "classification":
        targets, classes = read_classes(
            [table.column(label) for table in tables], trained_on.classes if trained_on else None
        )
    else:
        targets = [read_numbers([table.column(label)], table.delimiter, decimal)[0] for table in tables]
    splits = {
        split: Sentences(examples, torch.from_numpy(values), tokens)
        for split, examples, values in zip(files, texts, targets, strict=True)
    }
    shares = shares_to_hold_out(splits, val_share, test_share)
    splits.update(zip(("train", *shares), splits["train"].hold_out(*shares.values()), strict=True))
    train = splits["train"] = splits["train"].pick(limited(torch.arange(len(splits["train"])), limit))
    objective: Objective = Classification()
    if classes is None and len(train):
        objective = scaled = (
            Regression(*trained_on.target) if trained_on and trained_on.target else Regression.fitted(train.targets)
        )
        for examples in splits.values():
            examples.targets = scaled.standardized(examples.targets)
    return Data(
        train=train,
        val=splits["val"],
        test=splits["test"],
        num_classes=len(classes) if classes else 1,
        classes=classes,
        vocabulary=len(tokenizer),
        objective=objective,
        preprocessing=tokens,
    )


def _texts(table: Table, names: Sequence[str]) -> Texts:
    columns = [table.column(name) for name in names]
    for column in columns:
        if (row := next((row for row, cell in enumerate(column.cells) if not cell.strip()), None)) is not None:
            raise column.error(row, "is no text. Fill it in, or remove the row.")
    return list(zip(*(map(str.strip, column.cells) for column in columns), strict=True))


def _warn_of_copies(tables: Sequence[Table], texts: Sequence[Texts]) -> None:
    seen = set(texts[0])
    for table, examples in zip(tables[1:], texts[1:], strict=True):
        if lines := [line for line, text in zip(table.lines, examples, strict=True) if text in seen]:
            warnings.warn(
                f"{len(lines)} of the texts in {table.path} are also in {tables[0].path}, the first in line "
                f"{lines[0]}. Its scores will be too good.",
                stacklevel=1,
            )
