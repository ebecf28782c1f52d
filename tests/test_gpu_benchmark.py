"""Time on a GPU is scarce, so its benchmark runs through on the CPU first, at tiny sizes."""

import pytest
import torch

from experiments.benchmarks import gpu, gpu_steps, gpu_timing

CPU = torch.device("cpu")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_each_part_gives_its_rows(monkeypatch, capsys):
    def medians(candidates, rounds):
        return {name: (call(), 1.0 + at)[1] for at, (name, call) in enumerate(candidates.items())}

    monkeypatch.setattr(gpu_timing, "medians", medians)
    block, llama = gpu_steps.blocks(CPU, 32, 1, (2, 16), compiles=False), gpu_steps.llama(CPU, 64, 1, (2, 8))
    assert list(block) == list(llama) == ["bf16", *gpu_steps.RECIPES, "torchao FP8"]
    assert (block["fp8"], llama["nvfp4"]) == ("2.00x (MISSES 0.7)", "2.00x (MISSES 1.25)")
    assert list(gpu_steps.resnet(CPU, "squeezenet1_1", (2, 3, 32, 32))) == ["bf16", "FP8 roles", "mxfp8"]
    assert list(gpu_steps.generating(CPU, 64, 1, 2)) == ["bf16", "packed nf4"]
    gpu.codecs(CPU, 32), gpu.named_sums(CPU, 32), gpu.adamw_steps(CPU, {"small": [300]}), gpu_steps.main_job(CPU, 2)
    printed = capsys.readouterr().out
    assert all(
        row in printed for row in ("| dyn8, decode |", "| e4m3 as h100 |", "| 8 bits, fused |", "cuda_graph=true")
    )
