"""SmolLM2-135M with its blocks' matrices in nf4: what packing frees, and what decoding costs. Linux only."""

import importlib.util
from collections.abc import Sequence

import torch
from torch import nn

import qgrad
from experiments.benchmarks.processes import in_fresh_process, peak_growth, resident_bytes
from experiments.benchmarks.timing import Candidates, compare

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M", 128


def _load(dtype: str, is_quantized: bool = True) -> nn.Module:
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype)).requires_grad_(False)
    return qgrad.quantize_model(model, qgrad.Rule(match="*_proj", weight="nf4")) if is_quantized else model


def _both_passes(model: nn.Module) -> None:
    """The gradient goes back to the embeddings, as it does to the first adapter under LoRA."""
    tokens = torch.arange(TOKENS)[None]
    model.train()(inputs_embeds=model.get_input_embeddings()(tokens).requires_grad_(), labels=tokens).loss.backward()


def sizes(dtype: str, is_packed: bool) -> list[int]:
    """The matrices' float32 and held bytes; resident bytes before and after packing; and the rise during a step."""
    torch.set_num_threads(1)
    model = _load(dtype)
    for parameter in model.parameters():  # a mapped file is resident only once it has been read
        parameter.max()
    before = resident_bytes()
    if is_packed:
        qgrad.pack_weights(model)
    after, state = resident_bytes(), model.state_dict()
    names = [name for name in state if name.endswith("_proj.weight")]
    in_float32 = 4 * sum(model.get_parameter(name).numel() for name in names)
    # Many CPUs have no instructions for bfloat16, and would be slow.
    rise = peak_growth(lambda: _both_passes(model)) if dtype == "float32" else 0
    return [in_float32, sum(state[name].nbytes for name in names), before, after, rise]


def _steps() -> Candidates:
    plain, coded, packed = _load("float32", False), _load("float32"), qgrad.pack_weights(_load("float32"))
    return {
        "float": lambda: _both_passes(plain),
        "`nf4`": lambda: _both_passes(coded),
        "`nf4`, packed": lambda: _both_passes(packed),
    }


def run(threads: Sequence[int]) -> None:
    """Print the tables. Each row of the first is from a fresh process, under the default allocator."""
    if not importlib.util.find_spec("transformers"):
        print("It needs transformers.")
        return
    print("\n| Model | Matrices, MB | Of float32 | Resident as loaded, MB | Resident then, MB | Rise in a step, MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for dtype, is_packed in (("float32", False), ("float32", True), ("bfloat16", True)):
        in_float32, held, before, after, rise = in_fresh_process(sizes, dtype, is_packed, environment={})
        cells = [
            f"{held / 1e6:.1f}",
            f"{held / in_float32:.3f}",
            *(f"{x / 1e6:.0f}" if x else "" for x in (before, after, rise)),
        ]
        print(f"| {dtype}{', packed' * is_packed} | {' | '.join(cells)} |", flush=True)
    compare(f"Both passes on {TOKENS} tokens", {"SmolLM2-135M": _steps}, threads, rounds=5)
