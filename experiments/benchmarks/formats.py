"""Every family of formats on 2^20 float32 values, as multiples of a `clone` of the same tensor."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import qgrad
from experiments.benchmarks.peers import peer
from experiments.benchmarks.timing import compare, medians, print_table

NAMES = (
    *("e4m3", "e5m2", "e2m1", "fp16", "bf16", "int8", "int8@channel", "int4@64", "uint4@64", "e4m3@tensor", "bfp8"),
    *("mxfp8", "mxfp6", "mxfp4", "mxint8", "nvfp4", "sign", "nf4", "dyn8", "udyn8", "dyn4", "smaq", "s2fp8"),
    *("e4m3fnuz", "int8@token", "ternary", "nvfp4:up", "nvfp4:four6", "nvfp4:eden", "int4@64:mse"),
)


def _codecs() -> dict[str, qgrad.Codec]:
    own_table = qgrad.Codebook(torch.linspace(-1, 1, 256).tolist(), scale=256)
    return {f"`{name}`": qgrad.codec(name) for name in NAMES} | {"any table of 256": own_table}


def _operations(codec: qgrad.Codec, x: Tensor) -> dict[str, Callable[[], object]]:
    fields = codec.fields()
    has_modes = "rounding" in fields and fields.get("scale_rule") != "two_level_eden"
    modes = {mode: qgrad.codec(fields | {"rounding": mode}) for mode in ("nearest", "stochastic") if has_modes}
    operations = {mode: partial(variant, x) for mode, variant in (modes or {"nearest": codec}).items()}
    return operations | {"`encode`": partial(codec.encode, x), "`decode`": codec.encode(x).decode}


def _ratios(rows: int, rounds: int, wanted: Sequence[str] = ()) -> dict[str, dict[str, str]]:
    # Where a tensor lies in memory can halve the speed of its clone, so take the median over several.
    tensors = [torch.randn(rows, 1024) for _ in range(5)]
    ratios: dict[str, list[float]] = {}
    for x in tensors:  # all formats in turn against one clone, so that rows can be compared
        calls = {
            f"{operation}|{name}": call
            for name, codec in _codecs().items()
            for operation, call in _operations(codec, x).items()
            if not wanted or operation in wanted
        }
        seconds = medians({"clone": x.clone, **calls}, rounds)
        for cell in calls:
            ratios.setdefault(cell, []).append(seconds[cell] / seconds["clone"])
    columns: dict[str, dict[str, str]] = {}
    for cell, found in ratios.items():
        operation, name = cell.split("|")
        ratio = statistics.median(found)
        columns.setdefault(operation, {})[name] = f"{ratio:.{2 if ratio < 1.5 else 1 if ratio < 20 else 0}f}"
    return columns


def _peers(x: Tensor) -> dict[str, Callable[[], object]]:
    peers = {"`clone`": x.clone, "torch's float8 cast and back": lambda: x.to(torch.float8_e4m3fn).float()}
    peers |= {
        f"qgrad `{name}`": partial(qgrad.codec(name), x) for name in ("e4m3", "e4m3:sr", "mxfp8", "mxfp4", "nvfp4")
    }
    if quant := peer("qtorch.quant"):
        peers |= {
            f"QPyTorch e4m3, {mode}": partial(quant.float_quantize, x, 4, 3, mode) for mode in ("nearest", "stochastic")
        }
    if mx := peer("torchao.prototype.mx_formats.mx_tensor"):
        for name, dtype in (("MXFP8", torch.float8_e4m3fn), ("MXFP4", torch.float4_e2m1fn_x2)):
            peers[f"torchao {name}"] = lambda dtype=dtype: mx.MXTensor.to_mx(x, dtype, 32).dequantize(x.dtype)
    if nv := peer("torchao.prototype.mx_formats.nvfp4_tensor"):
        peers["torchao NVFP4"] = lambda: nv.NVFP4Tensor.to_nvfp4(
            x, per_tensor_scale=nv.per_tensor_amax_to_scale(x.abs().max())
        ).dequantize(x.dtype)
    return peers


def _searched(x: Tensor) -> dict[str, Callable[[], object]]:
    return {f"`{name}`": partial(qgrad.codec(name), x) for name in ("nvfp4", "nvfp4:four6", "nvfp4:eden")}


def run(threads: Sequence[int]) -> None:
    """Print the tables."""
    for count in threads:
        torch.set_num_threads(count)
        columns = _ratios(1024, rounds=5)
        columns["nearest, 10x the values"] = _ratios(10240, rounds=1, wanted=["nearest"])["nearest"]
        print_table(f"{count} thread{'s' * (count > 1)}", columns)
    sizes = {"2^20": 1024, "10 x 2^20": 10240}
    cases = {name: lambda rows=rows: _searched(torch.randn(rows, 1024)) for name, rows in sizes.items()}
    compare("Refined scales", cases, threads, rounds=9, repeats=3)
    compare("Round trip", {"": lambda: _peers(torch.randn(1024, 1024))}, threads, rounds=5, repeats=3)
