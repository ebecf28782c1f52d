"""Times on a GPU: codecs against a `clone`, a GPT's step under each recipe, and packed AdamW's memory.

It needs only torch, its Triton, NumPy and safetensors.
"""

import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

import qgrad
from experiments.benchmarks.counting import mlp_steps
from experiments.benchmarks.timing import Candidates, medians, print_table

ONE_PASS = ("q4.12", "q4.12:sr", "e4m3", "bf16:sr", "int4@128", "uint4@64", "mxfp8", "mxfp4", "mxfp4:sr", "nf4", "dyn8")
TWO_PASSES = ("int8", "int8@channel", "nvfp4", "nvfp4:sr", "smaq", "s2fp8")
TARGETS = dict.fromkeys(ONE_PASS, 1.15) | dict.fromkeys(TWO_PASSES, 1.7) | {"nvfp4 recipe": 1.3}
RECIPES = ("fp8", "mxfp8", "mxfp4", "nvfp4")
_REPEATS = 10  # between two waits for the device, so that launching overlaps with running as it does in training


def _ratios(candidates: Candidates, device: torch.device, repeats: int, rounds: int) -> dict[str, str]:
    """The first candidate's time, and the others' ratios to it with any target."""

    def repeated(call: Callable[[], object]) -> None:
        for _ in range(repeats):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    (first, base), *rest = medians({name: partial(repeated, call) for name, call in candidates.items()}, rounds).items()
    cells = {first: f"{base / repeats * 1e3:.3g} ms"}
    for name, seconds in rest:
        is_missed = seconds / base > TARGETS.get(name, float("inf"))
        cells[name] = f"{seconds / base:.2f}x" + (f" (target {TARGETS[name]})" if is_missed else "")
    return cells


def codecs(device: torch.device, side: int) -> None:
    """Round trips of side by side values, and packing."""
    columns = {}
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.randn(side, side, device=device, dtype=dtype)
        calls = {"clone": x.clone} | {name: partial(qgrad.codec(name), x) for name in (*ONE_PASS, *TWO_PASSES)}
        for name in ("mxfp4", "dyn8"):
            packed = qgrad.codec(name).encode(x)
            calls |= {f"{name}, encode": partial(packed.codec.encode, x), f"{name}, decode": packed.decode}
        columns[str(dtype).removeprefix("torch.")] = _ratios(calls, device, _REPEATS, rounds=15)
    print_table(f"{side * side:,} values", columns)


def _gpt_step(recipe: str | None, device: torch.device, width: int, layers: int, tokens: tuple[int, int]) -> Callable:
    # By its file, since the package around it needs torchvision and scikit-learn.
    gpt = runpy.run_path(str(Path(qgrad.__file__).parent / "tasks/models/gpt.py"), run_name="qgrad.tasks.models.gpt")[
        "gpt"
    ]
    model = gpt(tokens[1:], 256, 256, layers=layers, width=width, heads=width // 64).to(device)
    if recipe is not None:  # as the presets do
        qgrad.quantize_model(model, qgrad.Policy({"ends": qgrad.Rule(index=[0, -1])}, qgrad.Rule(matmuls=recipe)))
    optimizer, text = torch.optim.AdamW(model.parameters()), torch.randint(256, (tokens[0], tokens[1] + 1)).to(device)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()).backward()
        optimizer.step()

    return step


def steps(device: torch.device, width: int, layers: int, tokens: tuple[int, int]) -> None:
    """Training steps, without TF32 as in the trainer."""
    gpt = {
        f"{name} recipe" if name else "float32": _gpt_step(name, device, width, layers, tokens)
        for name in (None, *RECIPES)
    }
    mlp = dict(zip(("float32", "every tensor in q4.12:sr"), mlp_steps(device), strict=True))
    title = f"GPT, {layers} layers of width {width}, {tokens[0]} x {tokens[1]} tokens"
    print_table("Step", {title: _ratios(gpt, device, 1, rounds=7), "MLP": _ratios(mlp, device, _REPEATS, rounds=7)})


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
        case: _ratios({name: step(make, sizes) for name, make in _ADAMWS.items()}, device, 1, rounds=7)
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


def main() -> None:
    """Print the tables for the current GPU."""
    if not torch.cuda.is_available():
        sys.exit("There is no GPU that torch can use, so nothing was timed. `make bench ARGS=launches` needs none.")
    device = torch.device("cuda", torch.cuda.current_device())
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, {qgrad.backend(device)} back end")
    torch.manual_seed(0)
    codecs(device, 2**13)
    steps(device, width=768, layers=6, tokens=(16, 1024))
    adamw_steps(device, {"8 x 2^24": [2**24] * 8, "300 x 256": [256] * 300})
    adamw_memory(device)
    if qgrad.backend(device) != "triton":
        sys.exit("These are not the Triton kernels' figures: the warnings above say why.")


if __name__ == "__main__":
    main()
