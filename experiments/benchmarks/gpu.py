"""Times on a GPU: codecs against a `clone`, training steps against bf16 and torchao, and packed AdamW.

It needs only torch, its Triton, NumPy and safetensors. What needs a package that is missing is left out.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import qgrad
from experiments.benchmarks import gpu_steps
from experiments.benchmarks.gpu_timing import ratios
from experiments.benchmarks.peers import peer
from experiments.benchmarks.timing import print_table

ONE_PASS = ("q4.12", "q4.12:sr", "e4m3", "bf16:sr", "int4@128", "uint4@64", "mxfp8", "mxfp4", "mxfp4:sr", "nf4", "dyn8")
TWO_PASSES = ("int8", "int8@channel", "nvfp4", "nvfp4:sr", "smaq", "s2fp8")
TARGETS = dict.fromkeys(ONE_PASS, 1.15) | dict.fromkeys(TWO_PASSES, 1.7) | {"8 bits, fused": 0.35}


def codecs(device: torch.device, side: int) -> None:
    """Round trips of side by side values, and packing."""
    columns = {}
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.randn(side, side, device=device, dtype=dtype)
        calls = {"clone": x.clone} | {name: partial(qgrad.codec(name), x) for name in (*ONE_PASS, *TWO_PASSES)}
        for name in ("mxfp4", "dyn8"):
            packed = qgrad.codec(name).encode(x)
            calls |= {f"{name}, encode": partial(packed.codec.encode, x), f"{name}, decode": packed.decode}
        columns[str(dtype).removeprefix("torch.")] = ratios(calls, device, TARGETS, repeats=10, rounds=15)
    print_table(f"{side * side:,} values", columns)


def named_sums(device: torch.device, side: int) -> None:
    """Products under each card's name, over this card's own in bfloat16."""
    x = torch.randn(side, side, device=device)
    operands = {"bf16": x.bfloat16(), "e4m3": x.to(torch.float8_e4m3fn)}
    calls = {"torch, bf16": partial(torch.mm, operands["bf16"], operands["bf16"].T)}
    for kind, card in (("bf16", "h100"), ("e4m3", "h100"), ("bf16", "a100")):
        calls[f"{kind} as {card}"] = partial(qgrad.matmul, operands[kind], operands[kind].T, card)
    print_table("Named sums", {f"{side}^3": ratios(calls, device, {}, repeats=3)})


def steps(device: torch.device) -> None:
    """Training steps under autocast."""
    for title, sizes in (("Block of width 4096", (4096, 1)), ("4 blocks of width 768", (768, 4))):
        print_table(title, {"8 x 1,024 tokens": gpu_steps.blocks(device, *sizes, (8, 1024), compiles=True)})
    if peer("transformers"):
        print_table("Llama, 8 layers of 2048", {"4 x 2,048 tokens": gpu_steps.llama(device, 2048, 8, (4, 2048))})
        print_table("Generating", {"32 tokens": gpu_steps.generating(device, 2048, 8, 32)})
    if peer("torchvision"):
        print_table("resnet50", {"batch 64": gpu_steps.resnet(device, "resnet50", (64, 3, 224, 224))})
    if peer("hydra") and peer("qgrad.conf"):
        gpu_steps.main_job(device, steps=200)


def _packed(weights: list[nn.Parameter], bits: int, fused: bool) -> torch.optim.Optimizer:
    buffers = {"exp_avg": "dyn8" if bits == 8 else "dyn4:sr", "exp_avg_sq": f"udyn{bits}:sr"}
    return qgrad.quantize_optimizer(torch.optim.AdamW(weights), buffers=buffers, packed=True, fused=fused)


_ADAMWS: dict[str, Callable[[list[nn.Parameter]], torch.optim.Optimizer]] = {
    "stock": torch.optim.AdamW,
    "stock, fused": partial(torch.optim.AdamW, fused=True),
    "8 bits, fused": partial(_packed, bits=8, fused=True),
    "4 bits, fused": partial(_packed, bits=4, fused=True),
    "8 bits": partial(_packed, bits=8, fused=False),
}


def adamw_steps(device: torch.device, cases: dict[str, list[int]]) -> None:
    """The step on tensors of these sizes."""

    def step(make: Callable, sizes: list[int]) -> Callable:
        weights = [nn.Parameter(torch.randn(size, device=device)) for size in sizes]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        return make(weights).step

    columns = {
        case: ratios({name: step(make, sizes) for name, make in _ADAMWS.items()}, device, TARGETS, repeats=3)
        for case, sizes in cases.items()
    }
    print_table("AdamW step", columns)


def adamw_memory(device: torch.device) -> None:
    """The most bytes a parameter that are allocated during a step, weights and gradients included."""
    cells = {}
    for name, make in _ADAMWS.items():
        before = torch.cuda.memory_allocated(device)
        weights = [nn.Parameter(torch.randn(2**24, device=device)) for _ in range(8)]
        optimizer = make(weights)
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats(device)
            optimizer.step()
        cells[name] = f"{(torch.cuda.max_memory_allocated(device) - before) / 2**27:.1f}"
        del weights, weight, optimizer
    print_table("AdamW, 8 tensors of 2^24", {"peak bytes a parameter": cells})


_PARTS: dict[str, Callable[[torch.device], None]] = {
    "steps": steps,
    "adamw": partial(adamw_steps, cases={"8 x 2^24": [2**24] * 8, "300 x 256": [256] * 300}),
    "memory": adamw_memory,
    "codecs": partial(codecs, side=2**13),
    "sums": partial(named_sums, side=4096),
}


def main() -> None:
    """Print the tables for the current GPU."""
    parser = argparse.ArgumentParser("make bench-gpu ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(_PARTS)}; by default all")
    if unknown := set(parts := parser.parse_args().parts) - _PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}")
    if not torch.cuda.is_available():
        sys.exit("There is no GPU that torch can use, so nothing was timed. `make bench ARGS=launches` needs none.")
    device = torch.device("cuda", torch.cuda.current_device())
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, {qgrad.backend(device)} back end")
    torch.manual_seed(0)
    for name in parts or _PARTS:
        _PARTS[name](device)
    if qgrad.backend(device) != "triton":
        sys.exit("These are not the Triton kernels' figures: the warnings above say why.")


if __name__ == "__main__":
    main()
