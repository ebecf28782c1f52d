"""A `Packed` without its bytes as plain data, for files. Reading one runs no code that the file names."""

import json
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from qgrad.codecs.base import DTYPES, Codec
from qgrad.codecs.names.building import codec
from qgrad.codecs.packed import Packed
from qgrad.codecs.wrappers.matrices import LAYOUTS, Filters, Stacked

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
_NEWER_VALUES = {
    "kind": "ternary",
    "scale": "token",
    "specials": "fnuz",
    "rounding": "nearest_up",
    "overflow": "symmetric",
}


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


def version_for(fields: dict[str, Any]) -> int:
    """The first version of packed files whose readers know the codec with these fields.

    A reader of version 1 would take a subnormal block scale for a normal one without a word.
    """
    has_newer_field = fields.keys() & {"stacked", "filter_groups", "square", "scale_from", "full_range"}
    has_newer_value = any(fields.get(name) == value for name, value in _NEWER_VALUES.items())
    has_newer_value |= fields["kind"] == "fixed_point" and fields["int_bits"] + fields["frac_bits"] > 32
    return 2 if has_newer_field or has_newer_value or str(fields.get("scale_rule")).startswith("two_level") else 1


def _codec_from(fields: dict[str, Any], known: list[Codec]) -> Codec:
    if (found := next((code for code in known if plain_fields(code) == fields), None)) is not None:
        return found
    inner = dict(fields)
    if "stacked" in fields and inner.pop("stacked") in LAYOUTS:
        return Stacked(_codec_from(inner, known), fields["stacked"])
    if "filter_groups" in fields:
        groups = inner.pop("filter_groups")
        return Filters(_codec_from(inner, known), groups)
    if "square" in fields and inner.pop("square") is True and (squares := codec(inner).in_squares()) is not None:
        return squares
    return codec(fields)


def packed_from(record: dict[str, Any], data: Tensor, known: Iterable[Codec] = ()) -> Packed:
    """The `Packed` of a record. A codec that is not registered must be among those `known`."""
    code = _codec_from(record["codec"], list(known))
    return Packed(code, data, tuple(record["shape"]), _DTYPES[record["dtype"]], record["axis"], record["invalid"])
