"""Fixed-point and integer weights as plain arrays."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qgrad.codecs import Packed
from qgrad.codecs.wrappers.matrices import read_by_part
from qgrad.common.files import replacing
from qgrad.errors import SettingError
from qgrad.export.stored_weights import Weights, storages, warn_of_computed_weights
from qgrad.kernels import dispatch
from qgrad.kernels.layout import groups_in


def export_integers(
    model: nn.Module, path: str | PathLike[str] | None = None, weights: Weights = None
) -> dict[str, np.ndarray]:
    """Fixed-point and integer parameters as plain arrays, also written to the .npz file `path` if it is given.

    For a parameter NAME there are NAME.codes, NAME.scale and NAME.zero_point, and its value is
    (codes - zero_point) * scale. The last two broadcast. Tensors without a codec come under their own names.
    """
    stored = storages(model, weights, takes_operand=lambda codec: codec.has_integer_codes)
    warn_of_computed_weights(model)
    arrays: dict[str, Any] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor in stored:
            arrays |= {
                f"{name}.{part}": x.cpu().numpy()
                for part, x in integers_of(name, stored[tensor].encode(name, tensor), tensor.shape).items()
            }
        else:
            arrays[name] = (
                tensor.detach()
                .cpu()
                .to(torch.float32 if tensor.dtype is torch.bfloat16 else tensor.dtype)
                .numpy()
                .copy()
            )
    if path is not None:
        with replacing(Path(path)) as draft, draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
    return arrays


def integers_of(name: str, packed: Packed, shape: tuple[int, ...]) -> dict[str, Tensor]:
    """The codes, the scale and the zero point of the tensor called `name`."""
    codec: Any = packed.codec
    if not codec.has_integer_codes:
        raise SettingError(f"{name} is in {codec}. Only fixed point and integers have integer codes.")
    if packed.invalid:
        raise ValueError(f"{name} is not finite, so it has no integer codes.")
    if (by_part := read_by_part(packed, lambda part: integers_of(name, part, part.shape))) is not None:
        return by_part
    element: Any = codec.element()
    grouping = codec.grouping_of(packed.shape, packed.axis)
    codes, scales, zero_points = dispatch.read_integers(codec.in_kernel_layout(packed), element, grouping, packed.shape)
    codes, groups = codes.reshape(shape), groups_in(packed.shape, grouping)
    scale, zero = torch.tensor(2.0**-element.frac_bits, dtype=torch.float32), torch.tensor(0)
    if groups is not None and scales is not None:
        if codec.grouping == "channel" and groups.total > 1:
            along = [-1 if axis == (packed.axis or 0) % codes.dim() else 1 for axis in range(codes.dim())]
            spread = lambda x: x.view(along)  # noqa: E731
        else:
            spread = lambda x: groups.spread(x, shape)  # noqa: E731
        scale = scale * spread(scales)
        zero = zero if zero_points is None else spread(zero_points)
    width = element.bits + (not element.signed)  # signed throughout, so that codes - zero_point cannot wrap
    dtype = next(dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64) if 8 * dtype.itemsize >= width)
    return {"codes": codes.to(dtype), "scale": scale, "zero_point": zero.to(dtype)}
