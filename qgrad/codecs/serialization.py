"""A `Packed` without its bytes as plain data, for files. Reading one runs no code that the file names."""

import json
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from qgrad.codecs.base import DTYPES, Codec
from qgrad.codecs.names.building import codec
from qgrad.codecs.packed import Packed

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}


def plain_fields(code: Codec) -> dict[str, Any]:
    """The codec's kind and fields as JSON would return them."""
    return json.loads(json.dumps(code.fields(), default=repr))


def record_of(packed: Packed) -> dict[str, Any]:
    """Everything but the bytes."""
    return {
        "codec": plain_fields(packed.codec),
        "shape": list(packed.shape),
        "dtype": str(packed.dtype).removeprefix("torch."),
        "axis": packed.axis,
        "invalid": bool(packed.invalid),
    }


def packed_from(record: dict[str, Any], data: Tensor, known: Iterable[Codec] = ()) -> Packed:
    """The `Packed` of a record. A codec that is not registered must be among those `known`."""
    code = next((code for code in known if plain_fields(code) == record["codec"]), None) or codec(record["codec"])
    return Packed(code, data, tuple(record["shape"]), _DTYPES[record["dtype"]], record["axis"], record["invalid"])
