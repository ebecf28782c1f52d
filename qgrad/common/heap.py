"""Gives freed memory back to the operating system."""

import ctypes
import sys


def release_free_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB, and they count as resident. Elsewhere it does nothing."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(ctypes.c_size_t(0))
