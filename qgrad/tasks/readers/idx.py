"""Reads the IDX files that MNIST and its kin come in."""

import math
import struct
from pathlib import Path

import torch
from torch import Tensor

from qgrad.errors import SettingError
from qgrad.tasks.readers.decoding import read_bytes

FILES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
_UNSIGNED_BYTES = 0x08


def find_files(folder: Path) -> dict[str, Path]:
    """Those of the four files that `folder` has, gzipped or not."""
    # Some archivers turn "-idx" into ".idx", or unpack each file into a folder of its name.
    present = {
        path.name.lower().removesuffix(".gz").replace(".idx", "-idx"): path
        for path in sorted([*folder.glob("*ubyte/*"), *folder.glob("*")], reverse=True)
        if path.is_file()
    }
    return {name: present[name] for name in FILES if name in present}


def read_idx(path: Path, dims: int) -> Tensor:
    """The array of bytes, with `dims` axes, in an IDX file."""
    content = read_bytes(path)
    header = 4 + 4 * dims
    if len(content) < header or content[:4] != bytes([0, 0, _UNSIGNED_BYTES, dims]):
        raise SettingError(f"{path} is not an IDX file of bytes with {dims} axes.")
    shape = struct.unpack(f">{dims}I", content[4:header])
    if len(content) - header != math.prod(shape) or 0 in shape:
        raise SettingError(
            f"{path} holds {len(content) - header} values where its header says {shape}. Fetch it again."
        )
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header).reshape(shape)
