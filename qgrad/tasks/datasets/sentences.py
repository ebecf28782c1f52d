"""Splits of texts, or pairs of texts, with a target each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qgrad.errors import SettingError, check_whole
from qgrad.tasks.data import BatchedSplit, hold_out
from qgrad.tasks.preprocessing import Tokens

Texts = Sequence[tuple[str, ...]]


class Sentences(BatchedSplit):
    """Each batch is tokenized when it is needed, and padded to its longest example."""

    def __init__(self, texts: Texts, targets: Tensor, tokens: Tokens) -> None:
        self.texts, self.targets, self.tokens = texts, targets, tokens

    def __len__(self) -> int:
        return len(self.texts)

    def batch(self, indices: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        return self.tokens.tokenized([self.texts[at] for at in indices.tolist()]), self.targets[indices]

    def pick(self, indices: Tensor) -> "Sentences":
        """These examples only."""
        texts = [self.texts[at] for at in indices.tolist()]
        return Sentences(texts, self.targets[indices], self.tokens)

    def hold_out(self, *shares: float) -> list["Sentences"]:
        """The examples that are kept, shuffled, then each share. Copies of a text stay together."""
        copies: dict[tuple[str, ...], list[int]] = {}
        for at, text in enumerate(self.texts):
            copies.setdefault(tuple(" ".join(part.casefold().split()) for part in text), []).append(at)
        groups = list(copies.values())
        parts = hold_out(len(groups), *shares)
        return [
            self.pick(torch.tensor([at for group in part.tolist() for at in groups[group]]).long()) for part in parts
        ]


def check_tokenizer(tokenizer: Any, max_length: int, is_pair: bool) -> None:
    """Raise unless the model brought a tokenizer, and `max_length` suits it."""
    if tokenizer is None:
        raise SettingError(
            "Labelled text needs a model that brings a tokenizer: model=hf, or your own with a setting `tokenizer`."
        )
    least = tokenizer.num_special_tokens_to_add(is_pair) + 1 + is_pair
    check_whole("max_length", max_length, least, min(tokenizer.model_max_length, 2**31))
