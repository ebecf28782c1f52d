"""Tokenizes a text of any length a stretch at a time, with the tokens that it would have as a whole.

What a tokenizer makes of a stretch depends on what is around it: words merge, and some tokenizers mark the start of
their input. So the text is cut only where the tokens before the cut are seen not to depend on what follows, and each
stretch is tokenized behind the end of the one before, whose tokens are then dropped.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from qgrad.errors import SettingError

_MARGIN = 512
"""The characters on either side of a cut that the tokenizer is shown."""
_STRETCHES_AT_ONCE = 16  # a fast tokenizer shares them among its threads
_TRIES = 16
# The end of a word, or else the end of a run of letters, as in a script without spaces. Inside a run, a cut would
# depend on where the run began.
_CUTS = (re.compile(r"(?<=\S)(?=\s)"), re.compile(r"(?<=\w)(?=\W)"))


def encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """The tokens of each text, with no special ones added."""
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    return tokenizer(texts, **options)["input_ids"] if texts else []


def added_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text and after it."""
    marked = tokenizer("a", return_special_tokens_mask=True)
    tokens, is_added = marked["input_ids"], marked["special_tokens_mask"]
    start = next((at for at, flag in enumerate(is_added) if not flag), len(tokens))
    return tokens[:start], tokens[start + is_added.count(0) :]


def stream_tokens(tokenizer: Any, pieces: Iterable[str], length: int = 2**16) -> Iterator[list[int]]:
    """Lists that add up to `tokenizer("".join(pieces)).input_ids`. About `length` characters make one."""
    first, last = added_around(tokenizer)
    yield first
    stretches = _stretches(tokenizer, pieces, length)
    while batch := list(itertools.islice(stretches, _STRETCHES_AT_ONCE)):
        leads = encode(tokenizer, [lead for lead, _ in batch])
        for (_, text), lead, tokens in zip(batch, leads, encode(tokenizer, list(map("".join, batch))), strict=True):
            if tokens[: len(lead)] != lead:
                raise SettingError(
                    f"The tokens before {text[:40]!r} depend on text over {_MARGIN} characters later, so this "
                    "tokenizer cannot take the corpus in parts. Choose another with model.tokenizer."
                )
            yield tokens[len(lead) :]
    yield last


def _stretches(tokenizer: Any, pieces: Iterable[str], length: int) -> Iterator[tuple[str, str]]:
    """Each stretch, after the text that leads up to it."""
    held: list[str] = []
    lead, size, wanted = "", 0, length
    for piece in pieces:
        for at in range(0, len(piece), length):
            held.append(piece[at : at + length])
            size += len(held[-1])
            if size < wanted + 2 * _MARGIN:
                continue
            text = "".join(held)
            if (cut := _find_cut(tokenizer, text, max(_MARGIN, wanted // 2))) is None:
                held, wanted = [text], 2 * size
            else:
                yield lead, text[:cut]
                lead, held, size, wanted = text[cut - _MARGIN : cut], [text[cut:]], size - cut, length
    yield lead, "".join(held)


def _find_cut(tokenizer: Any, text: str, earliest: int) -> int | None:
    for pattern in _CUTS:
        for match in itertools.islice(pattern.finditer(text, earliest, len(text) - _MARGIN), _TRIES):
            cut = match.start()
            before, around = encode(tokenizer, [text[cut - _MARGIN : cut], text[cut - _MARGIN : cut + _MARGIN]])
            if around[: len(before)] == before:
                return cut
    return None
