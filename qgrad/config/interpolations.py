"""Counts what a config's interpolations would come to. OmegaConf resolves each anew at every use, without a bound."""

import re
from collections.abc import Iterator
from typing import Any

from qgrad.errors import SettingError
from qgrad.limits import MOST_INTERPOLATED

Place = tuple[Any, ...]

_INNERMOST = re.compile(r"(?<!\\)\$\{([^{}]*)\}")
_ANY = "\0"  # stands for an inner interpolation, which may name any key


def check_interpolations(name: object, content: Any) -> None:
    """Raise if the interpolations in `content`, which is plain data, multiply. None is resolved."""
    sizes: dict[Place, int] = {}

    def size(place: Place, node: Any) -> int:
        if place not in sizes:
            sizes[place] = 0  # OmegaConf reports a cycle itself
            sizes[place] = 1 + sum(size((*place, key), child) for key, child in _children(node)) + added(place, node)
        return sizes[place]

    def added(place: Place, node: Any) -> int:
        # Where an inner interpolation picks the key, the largest candidate counts.
        return sum(max((size(*found) for found in _find(content, path)), default=1) for path in _paths(place, node))

    total = 0
    for place, text in _texts((), content):
        key = ".".join(map(str, place))
        try:
            total += added(place, text)
        except RecursionError:
            raise SettingError(f"{name}: The chain of interpolations from {key} is too long to follow.") from None
        if total > MOST_INTERPOLATED:
            raise SettingError(
                f"{name}: With {key}, its interpolations add more than {MOST_INTERPOLATED:,} values, which is the "
                "limit."
            )


def _children(node: Any) -> list[tuple[Any, Any]]:
    return list(node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ())


def _texts(place: Place, node: Any) -> Iterator[tuple[Place, str]]:
    if isinstance(node, str) and "${" in node:
        yield place, node
    for key, child in _children(node):
        yield from _texts((*place, key), child)


def _paths(place: Place, node: Any) -> Iterator[list[str]]:
    """The keys that the text at `place` refers to, each from the root."""
    while isinstance(node, str) and (bodies := _INNERMOST.findall(node)):
        node = _INNERMOST.sub(_ANY, node)
        for body in bodies:
            key = body.rpartition(":")[2].partition(",")[0].strip(" '\"")  # a resolver such as oc.select takes a key
            up = len(key) - len(key.lstrip("."))
            yield [*map(str, place[:-up] if up else ()), *re.findall(r"[^.\[\]]+", key)] if key else [""]


def _find(root: Any, path: list[str]) -> Iterator[tuple[Place, Any]]:
    found: list[tuple[Place, Any]] = [((), root)]
    for part in path:
        yield from ((place, node) for place, node in found if isinstance(node, str))  # it may lead on
        found = [
            ((*place, key), child)
            for place, node in found
            for key, child in _children(node)
            if _ANY in part or str(key) == part
        ]
    yield from found
