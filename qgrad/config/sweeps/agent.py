"""Lets W&B's sweep agent drive qgrad. It writes `--key=value`, with each value as Python prints it."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any

from qgrad.common.overrides import quoted
from qgrad.config.resolve import ROOT_KEYS

# argparse also takes any beginning of one.
_HYDRA_FLAGS = (
    *("help", "hydra-help", "version", "cfg", "resolve", "package", "run", "multirun", "shell-completion"),
    *("config-path", "config-name", "config-dir", "experimental-rerun", "info"),
)


def as_overrides(arguments: Sequence[str]) -> list[str]:
    """`arguments`, with Hydra's overrides in the place of each `--key=value` that is not one of its flags."""
    found = []
    for argument in arguments:
        key, is_pair, text = argument.removeprefix("--").partition("=")
        is_flag = key not in (*ROOT_KEYS, "experiment") and any(flag.startswith(key) for flag in _HYDRA_FLAGS)
        found += (
            list(_overrides(key, _parsed(text))) if argument[:2] == "--" and is_pair and not is_flag else [argument]
        )
    return found


def _parsed(text: str) -> Any:
    """A list, a mapping or None as Python has printed it. Anything else stays text, for Hydra to read."""
    try:
        return ast.literal_eval(text) if text == "None" or text[:1] in ("[", "{") else text
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return _AsWritten(text)


class _AsWritten(str):
    """A list or a mapping in Hydra's own spelling."""


def _overrides(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value:  # W&B's nested parameters
        for name, child in value.items():
            sign, name = re.fullmatch(r"(\+*)(.*)", str(name), re.DOTALL).groups()  # type: ignore[union-attr]
            yield from _overrides(f"{'' if key[0] == '+' else sign}{key}.{name}", child)
    else:
        yield f"{key}={_spelled(value)}"


def _spelled(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{name}:{_spelled(child)}' for name, child in value.items())}}}"
    if not isinstance(value, str):
        return "null" if value is None else str(value)
    is_plain = re.fullmatch(r"(?:[\w.:@/*+-]|\$\{[\w.]+\})+", value, re.ASCII)
    return value if is_plain or isinstance(value, _AsWritten) else quoted(value)
