"""Which parameters hold coded values already, so that a layer does not code them again.

Most scaled and statistical codes move a value on every round trip. Whoever writes coded values into a parameter keeps a
record of that, and hands it to the layers that read the parameter. Each keeps its own, which is copied and saved with
it. An edit through `.data` leaves no trace but the values, so a record holds only while their fingerprint does.
"""

import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from qgrad.codecs.base import Codec
from qgrad.codecs.coding import Coding
from qgrad.codecs.packed import Packed
from qgrad.codecs.serialization import plain_fields
from qgrad.common.sharding import local, shard_of, whole
from qgrad.kernels import dispatch

_SAME_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """64 bits that depend on every bit of a tensor and on its place.

    Attributes:
        is_sum: It is from a file of version 1, which has only the sum of the bit patterns.
    """

    value: Tensor
    is_sum: bool = False

    @classmethod
    def of(cls, x: Tensor) -> "Fingerprint":
        """That of `x` as it is now. If it is sharded, every rank must ask."""
        if (shard := shard_of(x)) is None:
            return cls(dispatch.fingerprint(whole(x).detach()))
        return cls(shard.add_up(dispatch.fingerprint(local(x), shard.start)))

    def fits(self, x: Tensor) -> Tensor:
        """Whether `x` has these values, as a flag on its device."""
        if not self.is_sum:
            return Fingerprint.of(x).value == self.value.to(x.device)
        words = whole(x).detach().view(_SAME_WIDTH[x.element_size()])
        return words.sum(dtype=torch.int64 if x.element_size() == 8 else torch.int32) == self.value.to(x.device)


@dataclass(frozen=True, eq=False)
class AlreadyCoded:
    """The values with this fingerprint came out of this canonical coding.

    Attributes:
        packed: The bytes that they were loaded from. The values alone would be packed under other statistics.
    """

    coding: Coding
    fingerprint: Fingerprint
    packed: Packed | None = None

    def describes(self, coding: Coding, x: Tensor) -> bool:
        """Whether it is about `coding`, whatever the values."""
        return self.coding == coding.canonical(x.dim())

    def plain(self) -> dict[str, Any]:
        """As data that loads with `weights_only=True`."""
        return {"codec": plain_fields(self.coding.codec), "axis": self.coding.axis, **vars(self.fingerprint)}

    @classmethod
    def from_plain(cls, saved: Mapping[str, Any], codec: Codec) -> "AlreadyCoded | None":
        """The record in `saved`, if it is about `codec`."""
        fingerprint = Fingerprint(saved["value"], saved["is_sum"])
        return cls(Coding(codec, saved["axis"]), fingerprint) if saved["codec"] == plain_fields(codec) else None


class Holder(Protocol):
    """Something that keeps records of some parameters."""

    def _coded_parameters(self) -> Iterable[tuple[Tensor, AlreadyCoded]]:
        """Its records."""

    def _note_coded(self, records: Mapping[Tensor, AlreadyCoded]) -> None:
        """Take over those of `records` that concern it."""


_holders: "weakref.WeakSet[Holder]" = weakref.WeakSet()
_lock = threading.Lock()


def enrol(holder: Holder) -> None:
    """Let `holder` hear of codings from now on. An optimizer is not told which layers read its parameters."""
    with _lock:
        _holders.add(holder)


def withdraw(holder: Holder) -> None:
    """Undo `enrol`."""
    with _lock:
        _holders.discard(holder)


def _all_holders() -> list[Holder]:
    with _lock:
        return list(_holders)


def announce(records: Mapping[Tensor, AlreadyCoded]) -> None:
    """Hand new records to all whom they concern."""
    for holder in _all_holders() if records else ():
        holder._note_coded(records)


def records_of(parameters: Iterable[Tensor]) -> dict[Tensor, AlreadyCoded]:
    """What any holder knows of these parameters."""
    wanted = set(parameters)
    return {x: record for holder in _all_holders() for x, record in holder._coded_parameters() if x in wanted}


def forget(parameter: Tensor) -> None:
    """Drop the ledgers' records of a parameter that is leaving its model. They would keep it in memory."""
    for holder in _all_holders():
        if isinstance(holder, Ledger):
            holder.records.pop(parameter, None)


class Ledger:
    """The records of one writer: an optimizer, or a packed file that was loaded."""

    def __init__(self) -> None:
        self.records: dict[Tensor, AlreadyCoded] = {}
        self._unannounced: dict[Tensor, AlreadyCoded] = {}
        enrol(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        enrol(self)

    def write(
        self, parameter: Tensor, coding: Coding, fingerprint: Fingerprint | None = None, packed: Packed | None = None
    ) -> None:
        """Note that the values with `fingerprint`, by default those that `parameter` has now, came from `coding`."""
        if not coding.codec.idempotent:
            record = AlreadyCoded(coding.canonical(parameter.dim()), fingerprint or Fingerprint.of(parameter), packed)
            self.records[parameter] = self._unannounced[parameter] = record

    def announce(self) -> None:
        """Tell the others of what has been written since the last time."""
        news, self._unannounced = self._unannounced, {}
        announce(news)

    def _coded_parameters(self) -> Iterator[tuple[Tensor, AlreadyCoded]]:
        """See `Holder`."""
        return iter(list(self.records.items()))

    def _note_coded(self, records: Mapping[Tensor, AlreadyCoded]) -> None:
        """See `Holder`."""
        self.records |= {parameter: records[parameter] for parameter in self.records if parameter in records}
