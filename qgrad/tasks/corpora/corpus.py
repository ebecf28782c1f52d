"""A corpus as one text for each split, read a piece at a time from files or through `datasets`."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qgrad.common.extras import text_extra
from qgrad.errors import SettingError, choices
from qgrad.tasks.datasets.downloads import explaining, in_one_line
from qgrad.tasks.readers.decoding import read_lines, read_pieces
from qgrad.tasks.readers.json_records import read_records

FIELD = "text"
_SPLITS = {"train": "train", "valid": "val", "validation": "val", "val": "val", "dev": "val", "test": "test"}
_SUFFIXES = (".txt", ".text", ".md", ".raw", ".tokens", ".jsonl", ".ndjson", ".parquet")
_WIKITEXT = re.compile(r"wiki\.(train|valid|test)\.(raw|tokens)(\.gz)?")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SHORT_NAMES = {
    "wikitext2": ("Salesforce/wikitext", "wikitext-2-raw-v1"),
    "wikitext103": ("Salesforce/wikitext", "wikitext-103-raw-v1"),
}
_ROWS_AT_ONCE = 1000

Document = Iterable[str]
"""The pieces of a text file, or the text of one row."""


@dataclass(frozen=True)
class Text:
    """Documents with a separator between them.

    Attributes:
        place: Where it is from, for messages.
        digest: Gives a hash that changes with the content.
    """

    place: str
    documents: Callable[[], Iterator[Document]]
    separator: str
    digest: Callable[[], str]

    def pieces(self) -> Iterator[str]:
        """Stretches that make up the whole."""
        for number, document in enumerate(self.documents()):
            yield self.separator * bool(number)
            yield from document


def read_corpus(path: str, subset: str | None, field: str, separator: str, encoding: str | None) -> dict[str, Text]:
    """The splits of a file, a folder or a data set. Unless files' names tell splits, all of them are `train`."""
    root = Path(path).expanduser()
    if root.is_file() and subset is not None:
        raise SettingError(f"subset={subset} is for a data set, and path={path} is a file.")
    if root.exists() and subset is None:
        return _read_files(path, field, separator, encoding)
    # A slip in a file's name is not to be looked up on the hub.
    is_name = _HUB_NAME.fullmatch(path) and _suffix(root) not in _SUFFIXES and not root.parent.is_dir()
    if not (is_name or path in _SHORT_NAMES or subset is not None):
        raise SettingError(
            f"path={path} is not a file or a folder (looked for {root.absolute()}). A data set on Hugging Face is "
            f"named OWNER/NAME, or {' or '.join(_SHORT_NAMES)}."
        )
    if encoding is not None:
        raise SettingError(f"encoding={encoding} is for files, and path={path} is taken for a data set.")
    return _read_dataset(path, subset, field, separator)


def _read_files(path: str, field: str, separator: str, encoding: str | None) -> dict[str, Text]:
    root = Path(path).expanduser()

    def text_of(place: str, files: Sequence[Path]) -> Text:
        if field != FIELD and not {"json", "parquet"} & set(map(_kind, files)):
            raise SettingError(f"field={field} is for Parquet and JSON Lines, and {place} is plain text.")

        def documents() -> Iterator[Document]:
            return (document for file in files for document in _documents(file, field, encoding))

        def digest() -> str:
            return repr([field, separator, encoding, *((_kind(file), _hash(file)) for file in files)])

        return Text(place, documents, separator, digest)

    if not root.is_dir():
        return {"train": text_of(path, [root])}
    by_split = _files_by_split(root)
    return {split: text_of(f"{path} ({split})" if len(by_split) > 1 else path, by_split[split]) for split in by_split}


def _files_by_split(root: Path) -> dict[str, list[Path]]:
    found: dict[str | None, list[Path]] = {}
    for file in sorted(root.rglob("*")):
        parts = file.relative_to(root).parts
        is_aside = any(part.startswith((".", "__")) for part in parts) or _is_about_the_data(file)
        is_data = _suffix(file) in _SUFFIXES or file.name.endswith(".json.gz")  # as C4's; other .json are about it
        if file.is_file() and is_data and not is_aside:
            found.setdefault(_split_of(parts), []).append(file)
    if not found:
        raise SettingError(f"path={root} has no file that ends in {', '.join(_SUFFIXES)}, gzipped or not.")
    if None in found and len(found) > 1:
        named = next(files[0] for split, files in found.items() if split is not None)
        raise SettingError(
            f"In path={root}, {named.relative_to(root)} is named for a split, but {found[None][0].relative_to(root)} "
            "is not. Put the files in folders train, val and test."
        )
    return {split or "train": files for split, files in found.items()}


def _is_about_the_data(file: Path) -> bool:
    return file.name.partition(".")[0].upper() in ("README", "LICENSE")


def _split_of(parts: Sequence[str]) -> str | None:
    """A folder's whole name, or a word in the file's, as in wiki.test.raw and train-00000-of-00001.parquet."""
    words = [*map(str.lower, parts[:-1]), *re.split(r"[._-]|\d+", parts[-1].lower())]
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _kind(file: Path) -> str:
    kinds = {".parquet": "parquet", **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json")}
    return "wikitext" if _WIKITEXT.fullmatch(file.name) else kinds.get(_suffix(file), "text")


def is_plain_file(path: str) -> bool:
    """Whether `path` is one file that can be read as text."""
    file = Path(path).expanduser()
    return file.is_file() and _kind(file) != "parquet"


def _hash(file: Path) -> str:
    try:
        with file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    except OSError as error:
        raise SettingError(f"{file} cannot be read ({error}).") from None


def _documents(file: Path, field: str, encoding: str | None) -> Iterator[Document]:
    kind = _kind(file)
    if kind == "text":
        yield read_pieces(file, encoding)
    elif kind == "wikitext":  # the rows that the hub's copy has
        yield from ([line if line.strip() else ""] for line in read_lines(file, encoding))
    elif kind == "json":
        for number, line in enumerate(read_lines(file, encoding), 1):
            yield from read_records(file, line, [field], whole=False, first_line=number).rows
    else:
        yield from _rows(str(file), field, parquet_batches(file, [field]))


def parquet_batches(file: Path, fields: Sequence[str] | None = None) -> Iterator[dict[str, list[Any]]]:
    """The columns of some rows at a time."""
    parquet = text_extra("pyarrow.parquet")
    try:
        with parquet.ParquetFile(file) as table:
            for field in fields or ():
                _check_field(str(file), field, table.schema_arrow.names)
            for batch in table.iter_batches(_ROWS_AT_ONCE, columns=fields):
                yield batch.to_pydict()
    except SettingError:
        raise
    except (OSError, ValueError) as error:
        raise SettingError(f"{file} cannot be read ({in_one_line(error)}). Fetch it again.") from None


def _check_field(place: str, field: str, names: Sequence[str]) -> None:
    if field not in names:
        raise SettingError(f"{place} has no column '{field}'. Set data.field. {choices(field, names)}")


def _rows(place: str, field: str, batches: Iterable[Mapping[str, list[Any]]]) -> Iterator[Document]:
    for number, value in enumerate((value for batch in batches for value in batch[field]), 1):
        if not isinstance(value, str):
            raise SettingError(f"{place}, row {number} has no text in '{field}', but {value!r:.40}.")
        yield [value]


def _read_dataset(name: str, subset: str | None, field: str, separator: str) -> dict[str, Text]:
    """The splits of what `datasets.load_dataset` gives, which it keeps on disk."""
    datasets = text_extra("datasets")
    repository, usual = _SHORT_NAMES.get(name, (name, None))
    way_out = (
        f"path={name} was taken for a data set on Hugging Face. Check it and data.subset. Without a network, pass a "
        "folder of its files."
    )
    with explaining(way_out, ValueError, datasets.exceptions.DatasetsError):
        loaded = datasets.load_dataset(os.path.expanduser(repository), subset or usual)

    def text_of(place: str, rows: Any) -> Text:
        _check_field(place, field, rows.column_names)

        def documents() -> Iterator[Document]:
            return _rows(place, field, rows.select_columns([field]).iter(_ROWS_AT_ONCE))

        def digest() -> str:
            whole = hashlib.sha256()
            for piece in text.pieces():
                whole.update(piece.encode())
            return whole.hexdigest()

        text = Text(place, documents, separator, digest)
        return text

    found = {_SPLITS[key]: text_of(f"{name} ({key})", rows) for key, rows in loaded.items() if key in _SPLITS}
    if not found:
        raise SettingError(f"path={name} has no split train, validation or test, but {', '.join(loaded)}.")
    return found
