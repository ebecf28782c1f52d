"""Tells, without reading a tensor, whether anything has written to its memory: through `.data` or a pointer too.

torch knows that of memory which is copy-on-write, since it must act before it hands out a pointer to write by. A lazy
clone that is dropped at once leaves the memory so. As its only owner, the tensor then gets it back without a copy.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qgrad.common.torch_private import has_aliases, is_copy_on_write, lazy_clone

# Tied weights and views share a storage, and so its seal. With two, renewing one would hide a write from the other.
_seals: "weakref.WeakValueDictionary[int, Seal]" = weakref.WeakValueDictionary()


class Seal:
    """Holds until something asks for write access to one storage. Make and renew seals in one thread at a time."""

    def __init__(self, x: Tensor) -> None:
        self._storage, self._is_current = weakref.ref(x.untyped_storage()), True

    @classmethod
    def of(cls, x: Tensor) -> "Seal | None":
        """One that holds now, or None if torch would not learn of every write."""
        storage = x.untyped_storage()
        if (old := _seals.get(id(storage))) is not None and old._storage() is storage:
            if old.holds(x):
                return old
            old._is_current = False
            _unseal(storage)
        if not (storage.resizable() and _is_supported(x.device)):  # NumPy and files have memory of a fixed size
            return None
        try:
            lazy_clone(x.detach())
        except RuntimeError:  # shared with other processes, for one
            return None
        vars(storage)["resize_"] = functools.partial(_unseal_and_resize, weakref.ref(storage))
        seal = _seals[id(storage)] = cls(x)
        return seal

    def holds(self, x: Tensor) -> bool:
        """Whether `x`, a tensor on its storage, is sure to be unchanged."""
        return self._is_current and is_copy_on_write(x)

    def renew(self, x: Tensor) -> None:
        """After a kernel of ours has read `x`: from Python, any pointer counts as one to write by."""
        lazy_clone(x.detach())

    def __del__(self) -> None:
        if self._is_current and (storage := self._storage()) is not None:
            _unseal(storage)


def _unseal(storage: torch.UntypedStorage) -> None:
    """Leave the memory as it was found, and mend it if `Tensor.resize_` has enlarged it meanwhile.

    torch then takes the new memory for copy-on-write, which it is not, and fails at every write to it.
    """
    try:
        storage.data_ptr()
    except RuntimeError:
        with suppress(RuntimeError):  # it makes the memory copy-on-write, and only then finds it marked so
            lazy_clone(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
        storage.data_ptr()


def _unseal_and_resize(reference: Callable[[], Any], nbytes: int) -> Any:
    """Offloading frees memory by resizing it. If that is copy-on-write, torch fails at every later write to it."""
    storage = reference()
    _unseal(storage)
    return type(storage).resize_(storage, nbytes)


@functools.cache
def _is_supported(device: torch.device) -> bool:
    """Whether this release of torch, on this device, works as the module says."""
    if device.type not in ("cpu", "cuda"):
        return False
    x = torch.zeros(1, dtype=torch.float32, device=device)
    for write in (x.data.zero_, x.data_ptr, x.untyped_storage().data_ptr):
        try:
            lazy_clone(x)
        except RuntimeError:
            return False
        was_sealed = is_copy_on_write(x)
        write()
        if not was_sealed or is_copy_on_write(x):
            return False
    return True


def leave_file(parameter: Tensor) -> None:
    """Move a parameter that is mapped from a file, as Hugging Face loads them, to memory that can be sealed.

    Only if no one could tell: the mapping is private, and no other tensor has the storage.
    """
    if parameter.is_cpu and not parameter.untyped_storage().resizable() and not has_aliases(parameter):  # noqa: SIM102
        if _is_privately_mapped(parameter.untyped_storage().data_ptr()):
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.detach().clone()


def _is_privately_mapped(address: int) -> bool:
    try:
        mappings = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:  # only Linux tells
        return False
    for line in mappings:
        span, access, _, _, inode = line.split()[:5]
        start, _, stop = span.partition(b"-")
        if int(start, 16) <= address < int(stop, 16):
            return access.endswith(b"p") and inode != b"0"
    return False
