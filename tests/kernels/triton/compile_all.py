"""Compiles every kernel for one target, and prints as JSON what it finds. It must run outside the interpreter."""

import json
import re
import sys

import torch

import qgrad
from experiments.benchmarks import assembly
from qgrad.codecs.ranged import Ranged
from qgrad.codecs.square import Square
from qgrad.kernels import dispatch

X = torch.zeros(256, 1024)
IMAGES = torch.zeros(4, 24, 10, 10).contiguous(memory_format=torch.channels_last)


def round_trip(spec, x=X, axis=None):
    return lambda: qgrad.codec(spec)(x, key=1, axis=axis)


def packing(spec, x=X, axis=None):
    return lambda: qgrad.codec(spec).encode(x, key=1, axis=axis).decode()


def measured():
    with qgrad.Meter():
        qgrad.Quantizer("q4.4", zero_clipped_grad=True)(X.clone().requires_grad_())


SEARCHED = {"kind": "codebook", "values": [1 + i / 4000 for i in range(700)], "rounding": "stochastic"}
CONTIGUOUS = {
    **{name: round_trip(name) for name in ("q4.12", "q4.12:sr", "q3.2:wrap:rna", "q4.4:nosat:floor", "bf16:sr")},
    **{name: round_trip(name) for name in ("e5m0:nosub", "e8m0:nosub", "mxfp4:pow2up:ceil", "nvfp4:sr", "uint4@64")},
    **{name: round_trip(name) for name in ("uint8@channel:rtz", "int8", "nf4:sr", "udyn8:sr", "sign@32")},
    "searched table": round_trip(SEARCHED),
    "bfloat16": round_trip("udyn4", X.bfloat16()),
    "float16": round_trip("mxfp8", X.half()),
    "along the first axis": round_trip("nvfp4", axis=0),
    "squares": lambda: Square(qgrad.codec("nvfp4"))(X),
    "given range": lambda: Ranged(qgrad.codec("e4m3@tensor"), torch.ones(2, 1))(X),
    "smaq": round_trip("smaq"),
    "hadamard": lambda: dispatch.hadamard(X, 16, -1),
    "hadamard along the first axis": lambda: dispatch.hadamard(X, 32, -2),
    "meter": measured,
}
OTHERS = {
    **{f"{name} packed": packing(name) for name in ("q3.3", "nvfp4", "uint4@64:sr", "dyn8", "smaq:range", "s2fp8")},
    "ragged and packed": packing("mxfp6:sr", IMAGES, 1),
    "channels last": round_trip("int8@channel:sr", IMAGES.bfloat16(), 1),
    "transposed": round_trip("mxfp4:sr", X.T),
    "past 2^31 values": lambda: qgrad.codec("q4.12:sr").overwrite(torch.empty(2**31 + 16, dtype=torch.float16), key=1),
    "key on the device": lambda: qgrad.codec("e4m3:sr")(X, key=torch.tensor(1)),
    "smaq clipped": lambda: qgrad.codec("smaq:clip:sample").clipped(X),
    "s2fp8": round_trip("s2fp8:sr"),
    "codes": lambda: dispatch.unpack_codes(dispatch.pack_codes(X > 0, 1), 1, X.numel()),
    "widest hadamard": lambda: dispatch.hadamard(X.T, 1024, -2),
    "float accumulator": lambda: qgrad.matmul(X, X.T, "fp16", 64),
    "fixed-point accumulator": lambda: qgrad.matmul(X.half(), X.T.half(), "q8.16:wrap:sr", key=1),
}

# float64's log2 and exp2 are library routines, which get their accuracy from a fused multiply-add.
LIBRARY = re.compile(r"fma\.rn\.f64|rcp\.approx\.ftz\.f64")


def nvidia_faults(kernel, takes_logarithms):
    code = re.sub(r"//.*|\.file.*", "", kernel.asm["ptx"])
    inexact = set(re.findall(r"\b(?:\w+\.[\w.]*(?:approx|full|ftz)[\w.]*|(?:fma|mad)\.[\w.]*f\d\d\w*)", code))
    # Without a rounding mode, ptxas is free to contract.
    inexact |= set(re.findall(r"\b(?:add|sub|mul)\.f(?:32|64)\w*", code))
    faults = [each for each in inexact if not (takes_logarithms and LIBRARY.fullmatch(each))]
    return faults + re.findall(r"(?:STACK|LOCAL):[1-9]\d*", assembly.cuobjdump(kernel, "-res-usage"))


def amd_faults(kernel, takes_logarithms):
    """Exact division is made of v_rcp and v_fma here, so this reads LLVM's own code, and the flags that allow less."""
    relaxed = r"\bf(?:add|sub|mul|div) (?:\w+ )*?(?:contract|afn|arcp|fast|reassoc)\b|!fpmath|llvm\.fmuladd\.\w+"
    inexact = set(re.findall(relaxed + r"|llvm\.(?:fma|amdgcn\.(?:rcp|rsq|fdiv\.fast))\.\w+", kernel.asm["llir"]))
    faults = [each for each in inexact if not (takes_logarithms and each.endswith("f64"))]
    machine = r"\.amdhsa_float_denorm_mode_\w+ [012]|\.(?:vgpr_spill_count|private_segment_fixed_size): +[1-9]\d*"
    return faults + re.findall(machine, kernel.asm["amdgcn"])


def main(target):
    is_amd, found = target.startswith("gfx"), []
    for case, call in (CONTIGUOUS | OTHERS).items():
        for launch in assembly.launches_of(call):
            kernel = assembly.compiled(launch, target)
            faults = (amd_faults if is_amd else nvidia_faults)(kernel, "s2fp8" in case)
            wide = r"_load_dwordx4" if is_amd else r"ld\.global\.(?:v4\.b32|v2\.b64|v8\.b32|v4\.b64)"
            if case in CONTIGUOUS and not re.search(wide, kernel.asm["amdgcn" if is_amd else "ptx"]):
                faults.append("no 128-bit load")
            found.append({"case": case, "kernel": launch.kernel.__name__, "faults": faults})
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
