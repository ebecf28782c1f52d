"""A product under a narrow accumulator against APyTypes, a card's sums, and the small GPT's step under each recipe."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

import qgrad
from experiments.benchmarks.timing import Candidates, compare
from qgrad.tasks.models.gpt import gpt

ROWS, DEPTH, COLUMNS = 128, 256, 256
BATCHES, CONTEXT, VOCABULARY = (16, 64), 128, 80
RECIPES = ("bf16", "fp8", "fp8_blocks", "int8", "mxfp8", "mxfp4", "nvfp4", "quartet2", "bitnet")


def _apytypes_product(a: torch.Tensor, b: torch.Tensor) -> dict[str, Callable[[], object]]:
    try:
        import apytypes
    except ImportError:
        print('APyTypes is left out; install it with pip install ".[bench]".')
        return {}
    left, right = (apytypes.APyFloatArray.from_float(x.numpy(), exp_bits=5, man_bits=10) for x in (a, b))

    def product() -> object:
        if apytypes.n_threads() != torch.get_num_threads():
            apytypes.reset_thread_pool(torch.get_num_threads())
        with apytypes.APyFloatAccumulatorContext(exp_bits=5, man_bits=10):
            return left @ right

    return {"APyTypes, fp16": product}


def _products() -> Candidates:
    a, b = torch.randn(ROWS, DEPTH).half().float(), torch.randn(DEPTH, COLUMNS).half().float()
    return {
        "qgrad, fp16": lambda: qgrad.matmul(a, b, "fp16"),
        "qgrad, fp16 in chunks of 64": lambda: qgrad.matmul(a, b, "fp16", chunk=64),
        "qgrad, fp16:sr": lambda: qgrad.matmul(a, b, "fp16:sr"),
        "qgrad, q16.16": lambda: qgrad.matmul(a, b, "q16.16"),
        **_apytypes_product(a, b),
    }


def _named_sums(side: int) -> Candidates:
    a, b = torch.randn(2, side, side)
    candidates = {"torch, float32": partial(torch.mm, a, b)}
    for card, kind in (("h100", "float8_e4m3fn"), ("h100", "bfloat16"), ("h100", "float32"), ("a100", "bfloat16")):
        candidates[f"`{card}`, {kind}"] = partial(qgrad.matmul, *(x.to(getattr(torch, kind)) for x in (a, b)), card)
    return candidates


def _gpt_step(recipe: str | None, batch: int) -> Callable[[], None]:
    model = gpt((CONTEXT,), VOCABULARY, VOCABULARY)
    if recipe is not None:  # as the presets do
        qgrad.quantize_model(model, qgrad.Policy({"ends": qgrad.Rule(index=[0, -1])}, qgrad.Rule(matmuls=recipe)))
    optimizer, text = torch.optim.AdamW(model.parameters()), torch.empty(batch, CONTEXT + 1, dtype=torch.int64)

    def step() -> None:
        text.random_(VOCABULARY)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()).backward()
        optimizer.step()

    return step


def _steps(batch: int) -> Candidates:
    return {recipe or "float32": _gpt_step(recipe, batch) for recipe in (None, *RECIPES)}


def run(threads: Sequence[int]) -> None:
    """Print the tables."""
    compare(f"{ROWS}x{DEPTH}x{COLUMNS} product", {"": _products}, threads, rounds=15)
    compare("A card's sums", {f"{side}^3": partial(_named_sums, side) for side in (256, 1024)}, threads, rounds=15)
    compare("GPT step", {f"batch {batch}": partial(_steps, batch) for batch in BATCHES}, threads, rounds=7)
