"""`cached_weights` rounds a weight once, and changes no result."""

import copy
import pickle

import pytest
import torch
from support import assert_all_same, assert_same, step
from torch import nn

import qgrad
from qgrad import Matmuls, Rule, quantize_model
from qgrad.nn.products import rounding


@pytest.fixture
def weights_rounded(monkeypatch):
    """Has an item for each time that a weight was rounded for a matmul."""
    found, keep = [], rounding.Rounder._keep

    def note(self, use, rounded):
        found.extend([use.matmul] * (use.site.tensor == "weight"))
        keep(self, use, rounded)

    monkeypatch.setattr(rounding.Rounder, "_keep", note)
    return found


def micro_batches(layer):
    torch.manual_seed(1)
    batches = [(torch.randn(8, 32), torch.randn(8, 16)) for _ in range(3)]
    return [result for seed, batch in enumerate(batches) for result in step(layer, *batch, seed)]


@pytest.mark.parametrize("has_a_card", [False, True])
@pytest.mark.parametrize("recipe", ["fp8", "fp8_blocks", "mxfp8", "nvfp4"])
def test_a_weight_is_rounded_once_for_each_matmul(card, weights_rounded, recipe, has_a_card):
    if has_a_card:
        card("h100")
    layer = quantize_model(nn.Linear(32, 16), Rule(matmuls=recipe))
    expected = micro_batches(copy.deepcopy(layer))
    weights_rounded.clear()
    with qgrad.cached_weights(layer):
        assert_all_same(micro_batches(layer), expected)
    assert weights_rounded == ["output", "input_grad"] and layer.layer_matmuls.weight_cache is None


def test_one_that_is_rounded_at_random_is_not_kept():
    layer = quantize_model(nn.Linear(32, 16), Rule(matmuls=Matmuls(output=("int4", "int4:sr"))))
    expected = micro_batches(layer)
    with qgrad.cached_weights(layer):
        assert_all_same(micro_batches(layer), expected)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_of_an_optimizer_is_noticed(fused):
    layer, x = quantize_model(nn.Linear(32, 16), Rule(matmuls="mxfp8")), torch.randn(8, 32)
    optimizer = qgrad.quantize_optimizer(torch.optim.SGD(layer.parameters(), 0.1), weights="q4.12", fused=fused)
    with qgrad.cached_weights(layer):
        layer(x).sum().backward()
        optimizer.step()
        found = layer(x)
    assert_same(found, layer(x))


def test_so_are_a_new_parameter_and_inference_mode():
    layer, x = quantize_model(nn.Linear(32, 16), Rule(matmuls="mxfp8")), torch.randn(8, 32, requires_grad=True)
    with qgrad.cached_weights(layer):
        with torch.inference_mode():
            layer(x)
        layer(x).sum().backward()
        layer.weight = nn.Parameter(2 * layer.weight)
        found, copied = layer(x), pickle.loads(pickle.dumps(layer))
    assert_same(found, layer(x))
    assert copied.layer_matmuls.weight_cache is None


def test_the_meter_counts_each_use():
    layer, rows = quantize_model(nn.Linear(32, 16), Rule(matmuls="mxfp8")), []
    for cached in (layer, nn.Identity()):
        with qgrad.cached_weights(cached), qgrad.Meter() as meter:
            micro_batches(layer)
        rows.append(meter.by_site())
    assert rows[0] == rows[1]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_so_are_torchs_fused_steps_and_memory_that_is_used_again(kind):
    layer, x = quantize_model(nn.Linear(32, 16), Rule(matmuls="mxfp8")), torch.randn(8, 32)
    optimizer = kind(layer.parameters(), 0.1, fused=True)
    with qgrad.cached_weights(layer):
        layer(x).sum().backward()
        optimizer.step()
        assert_same(layer(x), copy.deepcopy(layer)(x))
        for _ in range(2):
            layer.weight.data = 2 * layer.weight.data
        assert_same(layer(x), copy.deepcopy(layer)(x))
