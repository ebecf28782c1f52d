"""A model's weights at their true width, in one safetensors file."""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from qgrad import registry
from qgrad.codecs import Codec, Packed
from qgrad.codecs.coding import Coding
from qgrad.codecs.formats.element import takes_a_range
from qgrad.codecs.serialization import packed_from, plain_fields, record_of
from qgrad.codecs.stored import StoredWeight
from qgrad.common.files import replacing
from qgrad.errors import SettingError, listed
from qgrad.export.read_values import load_masters, remainder_for, survives_loading
from qgrad.export.stored_weights import (
    Weights,
    fixed_scales,
    storages,
    unique_tensors,
    warn_of_computed_weights,
)
from qgrad.nn.conversion.packed_sites import readers_in
from qgrad.nn.conversion.record import catch_up
from qgrad.nn.conversion.stored_folds import as_stored
from qgrad.nn.layers.base import quantized_layers
from qgrad.nn.layers.state import CALL_NUMBERS
from qgrad.nn.packing.exact_values import with_remainder
from qgrad.nn.packing.packed_weight import PackedParameter, is_packed
from qgrad.nn.packing.self_describing import from_record, has_record, with_record
from qgrad.nn.products.matmuls import LayerMatmuls
from qgrad.nn.quantizers.families import SiteFamily
from qgrad.nn.quantizers.quantizer import Quantizer, quantizers_of
from qgrad.nn.quantizers.ranges import FixedScales

FORMAT, FORMAT_VERSION = "qgrad-packed", 2
_REMAINDER = ".remainder"
Shapes = dict[str, tuple[int, ...]]


def save_packed(model: nn.Module, path: str | PathLike[str], weights: Weights = None) -> None:
    """Write the model's `state_dict` to one safetensors file, with each quantized parameter packed in its site's codec.

    The write is atomic. Loading gives the values that the layers read now. Under a recipe, a weight is stored as the
    forward matmul reads it. Of a weight that each pass rounds at random, the file has one draw.

    A weight that no one packed form reproduces is held at full width, with a warning: one that a recipe rotates, or a
    tied one that is read in two formats. So is the source of a parametrized or pruned weight. A weight that an
    optimizer has stored in SmaQ or S2FP8 needs a large remainder beside its bytes, so those pack smaller from master
    weights.

    Args:
        weights: For parameters that no site quantizes: the codec that the optimizer rounded them to, or the
            optimizer itself. Without it they are stored at full width.
    """
    catch_up(model)
    stored, (tensors, aliases) = storages(model, weights), unique_tensors(model)
    warn_of_computed_weights(model)
    readers = {group[0].parameter: group for group in readers_in(model)}
    quantized = {x for x, group in readers.items() if any(each.site or each.is_an_operand for each in group)}
    if not stored and not quantized:
        raise SettingError("No parameter has a codec. Quantize the model, or name the optimizer's with weights=.")
    contents, records, in_float, fixed = {}, {}, [], fixed_scales(model, stored)
    left_out = {buffer for source in fixed.values() for buffer in source.buffers()}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor not in left_out}
    aliases = {alias: name for alias, name in aliases.items() if name in tensors}
    codecs: dict[str, Any] = {}
    for name, tensor in tensors.items():
        packed = stored[tensor].encode(name, tensor) if tensor in stored else None
        if packed is not None and survives_loading(readers[tensor], stored[tensor], packed):
            if (remainder := remainder_for(readers[tensor], stored[tensor], packed)) is not None:
                contents[name + _REMAINDER] = remainder
            record, codec_name = record_of(packed), str(packed.codec)
            if name in fixed or scales_held_in(name, tensor):
                record["fixed_scales"] = True
            while codecs.setdefault(codec_name, record["codec"]) != record["codec"]:
                codec_name += "'"  # two that print alike
            records[name], tensor = record | {"codec": codec_name, "tensor_shape": list(tensor.shape)}, packed.data
        elif tensor in stored or tensor in quantized:
            in_float.append(name)
        contents[name] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    if in_float:
        warnings.warn(
            "The file holds these at full width, since no one packed form gives all that is read of them: "
            f"{listed(in_float)}.",
            stacklevel=2,
        )
    layout = {"codecs": codecs, "packed": records, "aliases": aliases}
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION)}
    metadata |= {key: json.dumps(value, separators=(",", ":")) for key, value in layout.items()}
    with replacing(Path(path)) as draft:
        _write(contents, draft, metadata | {"sha256": _digest(metadata, contents)})


def _write(contents: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    path.touch()
    mode = path.stat().st_mode  # what the umask allows; safetensors puts a private file in its place
    try:
        safetensors.torch.save_file(contents, path, metadata)
    except safetensors.SafetensorError as error:
        if number := re.search(r"(?:os error|code:) (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1]))) from None
        raise
    with suppress(OSError):  # some file systems have no modes
        path.chmod(mode)


def _digest(metadata: dict[str, str], contents: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps({key: metadata[key] for key in sorted(metadata) if key != "sha256"}).encode())
    for name, tensor in sorted(contents.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def load_packed(model: nn.Module, path: str | PathLike[str]) -> None:
    """Load a file from `save_packed` into `model`, which then predicts as the saved model did, to the bit.

    Quantize the model in the same way first. Its layers do not quantize the loaded weights a second time, and saving
    them again does not move them. A recipe gets master weights that it rounds to the file's values.

    A damaged or newer file, or one for another model, raises `ValueError` and leaves the model as it was. Nothing is
    unpickled.
    """
    catch_up(model)
    known = [quantizer.forward_codec for quantizer in quantizers_of(model) if quantizer.forward_codec is not None]
    held = {name for name, x in model.named_parameters(remove_duplicate=False) if is_packed(x)}
    state, packed = read_packed(path, known, lambda shapes: _check_fit(path, as_stored(model, shapes), shapes), held)
    sites = {f"{path}.observer." for path, site in model.named_modules() if isinstance(site, Quantizer)}
    for prefix in {key.removesuffix("scales") for key in state if key.endswith(".observer.scales")}:
        own = model.get_submodule(prefix.removesuffix(".observer.")).forward_codec if prefix in sites else None
        if str(own).encode() != bytes(state[f"{prefix}codec"].tolist()):  # it takes the decoded values
            del state[f"{prefix}scales"], state[f"{prefix}codec"]
    model.load_state_dict(state)
    declare_loaded(model, packed)


def read_packed(
    path: str | PathLike[str],
    known: Sequence[Codec] = (),
    check: Callable[[Shapes], object] = lambda shapes: None,
    keep_packed: Collection[str] = (),
) -> tuple[dict[str, Tensor], dict[str, Packed]]:
    """The decoded `state_dict` in a file, and the bytes of its packed tensors. `check` sees their shapes first.

    The tensors named in `keep_packed` come as a packed model's `state_dict` has them.
    """
    metadata, contents = _read(Path(path))
    try:
        codecs, records, aliases = (json.loads(metadata[key]) for key in ("codecs", "packed", "aliases"))
        remainders = {name: contents.pop(name + _REMAINDER) for name in records if name + _REMAINDER in contents}
        shapes = {
            name: tuple(records[name]["tensor_shape"] if name in records else x.shape) for name, x in contents.items()
        }
        check(shapes | {alias: shapes[name] for alias, name in aliases.items()})
        packed = {name: _packed(record, codecs, contents[name], known) for name, record in records.items()}
        state = dict(contents)
        for name, weight in packed.items():
            values = weight.decode().view(shapes[name])  # in any case, since it checks the bytes
            is_fixed = bool(records[name].get("fixed_scales"))
            if name in remainders and name in keep_packed:
                raise SettingError(f"No bytes in {weight.codec} alone hold {name}. Load {path} before pack_weights.")
            if name in remainders:
                values = with_remainder(values, remainders[name])
            state[name] = with_record(weight, shapes[name], is_fixed) if name in keep_packed else values
            if is_fixed:
                state |= _fixed_scales_in(name, weight)
    except (KeyError, TypeError, AttributeError, IndexError, RuntimeError) as error:
        raise ValueError(f"{path} is corrupt: its metadata does not describe its tensors ({error!r}).") from None
    state |= {alias: state[name] for alias, name in aliases.items()}
    return state, {name: _own_copy(weight) for name, weight in packed.items()}


def _own_copy(packed: Packed) -> Packed:
    """A copy of `packed` whose memory is not mapped from a file."""
    return replace(packed, data=packed.data.clone())


def _fixed_scales_in(name: str, packed: Packed) -> dict[str, Tensor]:
    """The `state_dict` entries that fix the scales of the parameter `name` to those in `packed`."""
    path, dot, own = name.rpartition(".")
    return FixedScales.from_packed(packed).state_dict(prefix=f"{path}{dot}quantizers.{own}.observer.")


def scales_held_in(name: str, parameter: Tensor) -> dict[str, Tensor]:
    """The `state_dict` entries for the fixed scales of a packed parameter. Any other parameter has none."""
    if isinstance(parameter, PackedParameter) and parameter.held.has_fixed_scales:
        return _fixed_scales_in(name, parameter.held.packed)
    return {}


def decode_in_place(state: dict[str, Any]) -> dict[str, Packed]:
    """Decode the packed weights in a `state_dict`, so that any model can load it. Returns their bytes."""
    found = {}
    for name in [name for name, x in state.items() if has_record(x)]:
        packed, shape, is_fixed = from_record(state[name])
        state[name], found[name] = packed.decode().view(shape), _own_copy(packed)
        if is_fixed:
            state.update(_fixed_scales_in(name, packed))
    return found


def declare_loaded(model: nn.Module, packed: Mapping[str, Packed]) -> None:
    """Declare to the model's layers that these parameters, as they are now, are stored in these bytes.

    A recipe quantizes its weights in any case, so it gets masters that it reads as those bytes.
    """
    current = model.state_dict(keep_vars=True)
    loaded = {current[name]: weight for name, weight in packed.items() if not is_packed(current[name])}
    rescaled = load_masters(model, loaded)
    stored = {
        x: StoredWeight.of(x, Coding(weight.codec, weight.axis), weight)
        for x, weight in loaded.items()
        if x not in rescaled and not weight.codec.facts.idempotent
    }
    for layer in quantized_layers(model):
        layer.declare_stored(stored)


def _packed(record: dict[str, Any], codecs: dict[str, Any], data: Tensor, known: Sequence[Codec]) -> Packed:
    if record["shape"] not in (record["tensor_shape"], [torch.Size(record["tensor_shape"]).numel()]):
        raise KeyError("shape")
    fields = codecs[record["codec"]]
    # A convolution's filters add a field to those of the layer's codec, and words to its name.
    is_known = any(str(codec) == record["codec"] or plain_fields(codec).items() <= fields.items() for codec in known)
    if fields["kind"] not in registry.names("codec") and not is_known:
        raise SettingError(f"The file's codec {record['codec']} is not registered. Import the code that defines it.")
    return packed_from(record | {"codec": fields}, data, known)


def _read(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        # safetensors checks the header's sizes against the file's length before it maps anything.
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} is a safetensors file, but not one from qgrad.save_packed.")
            if metadata.get("format_version") not in [str(known) for known in range(1, FORMAT_VERSION + 1)]:
                raise ValueError(
                    f"{path} has format version {metadata.get('format_version')}, and this qgrad reads up to "
                    f"version {FORMAT_VERSION}. Upgrade qgrad."
                )
            contents = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, corrupt or not a safetensors file ({error}).") from None
    if metadata.get("sha256") != _digest(metadata, contents):
        raise ValueError(f"{path} is corrupt: its checksum does not match.")
    return metadata, contents


def _check_fit(path: object, model: nn.Module, shapes: Shapes) -> None:
    """Raise unless a file with tensors of these `shapes` is one for `model`."""
    current = {name: x for name, x in model.state_dict(keep_vars=True).items() if not name.endswith(CALL_NUMBERS)}
    observers = tuple(
        f"{name}.{'observer.' if isinstance(module, Quantizer) else ''}".lstrip(".")
        for name, module in model.named_modules()
        if isinstance(module, SiteFamily)
        or (isinstance(module, Quantizer) and (takes_a_range(module.forward_codec) or module.can_be_calibrated))
    )
    sites = ((name, module) for name, module in model.named_modules() if isinstance(module, Quantizer))
    fixed = tuple(f"{name}." for name, site in sites if site.has_fixed_scales)
    # Of a recipe's sites, only the histories are there before any pass has run.
    recipes = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, LayerMatmuls))

    def is_optional(name: str) -> bool:
        return name.startswith(recipes) and ".history." not in name

    lacking = [name for name in current if name not in shapes and not name.startswith(fixed)]
    problems = [f"it lacks {name}" for name in lacking if not is_optional(name)]
    for name, shape in shapes.items():
        if name.startswith(observers) or name.endswith(CALL_NUMBERS) or is_optional(name):
            continue  # these take their shapes from the file
        if name not in current:
            problems.append(f"the model has no {name}")
        elif shape != tuple(current[name].shape):
            problems.append(f"its {name} has the shape {shape}, not {tuple(current[name].shape)}")
    if problems:
        raise ValueError(f"{path} is for another model: {listed(problems)}.")
