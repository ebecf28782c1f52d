"""Reads JSON Lines, or a JSON list of the same objects."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from qgrad.errors import SettingError, choices
from qgrad.tasks.readers.table import NameIndex, Table, key_of

_BETWEEN = re.compile(r"[\s,\[\]\ufeff\x1e]*")


def is_json(path: Path, text: str) -> bool:
    """By the name, or by the content."""
    named = {".json", ".jsonl", ".ndjson"} & {suffix.lower() for suffix in path.suffixes[-2:]}
    return bool(named or re.match(r'\s*(\[\s*)?\{\s*"', text))


def read_records(path: Path, text: str, wanted: Sequence[str], whole: bool, first_line: int = 1) -> Table:
    """The `wanted` fields of each object, or if `whole` all those that any object has, in alphabetical order."""
    objects = list(_objects(path, text, first_line))
    fields = (
        sorted({key for _, pairs in objects for key, _ in pairs}, key=lambda key: (key_of(key), key)) if whole else []
    )
    names = list({key_of(name): name for name in dict.fromkeys([*fields, *wanted])}.values())
    rows, index = [], NameIndex(path, ())
    for line, pairs in objects:
        if (keys := [key for key, _ in pairs]) != index.names:
            index = NameIndex(path, keys)
        rows.append([_field(f"{path}, line {line}", pairs, index, name) for name in names])
    return Table(path, names, rows, [line for line, _ in objects], None)


def nested_records(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line, and with the lists and objects in it."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return {key: plain(item) for key, item in value}
        return list(map(plain, value)) if isinstance(value, list) else _text(value) if isinstance(value, str) else value

    for line, pairs in _objects(path, text, 1):
        try:
            yield line, plain(pairs)
        except RecursionError:
            raise SettingError(f"{path}, line {line} is nested too deeply to be read. Flatten its fields.") from None


def _objects(path: Path, text: str, line: int) -> Iterator[tuple[int, tuple[tuple[str, Any], ...]]]:
    # Pairs, so that a key that comes twice is noticed.
    decoder, start, end, before = json.JSONDecoder(object_pairs_hook=tuple, strict=False), 0, 0, line - 1
    while (at := _BETWEEN.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, at), at
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise SettingError(
                f"{path}, line {line}: what begins here is not JSON ({error.msg}: line {before + error.lineno}, "
                f"column {error.colno})."
            ) from None
        except RecursionError:
            raise SettingError(f"{path}, line {line} is nested too deeply to be read. Flatten its fields.") from None
        except ValueError:
            raise SettingError(f"{path}, line {line} has a number with too many digits to be read.") from None
        if not isinstance(value, tuple):
            raise SettingError(f'{path}, line {line} must be an object, such as {{"text": "Fine.", "label": 1}}.')
        yield line, value


def _field(place: str, pairs: Sequence[tuple[str, Any]], index: NameIndex, name: str) -> str:
    found = [pairs[at][1] for at in index.matches(name)]
    if not found:
        raise SettingError(f"{place} has no field '{name}'. {choices(name, (key for key, _ in pairs))}")
    if len(found) > 1 or isinstance(found[0], tuple | list):
        raise SettingError(f"{place} has several values for '{name}', where one is needed.")
    value = found[0]
    return _text(value) if isinstance(value, str) else "" if value is None else json.dumps(value)


def _text(value: str) -> str:
    """Escapes hide from `read_text` both decomposed accents and half an emoji, which no tokenizer takes."""
    return unicodedata.normalize("NFC", value.encode(errors="replace").decode()).replace("\r\n", "\n")
