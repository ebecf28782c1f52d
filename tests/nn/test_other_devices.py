"""Saved tensors and observers away from the CPU, with the meta device standing in."""

import copy

import pytest
import torch
from stand_ins import Waits, aten
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import qgrad
from qgrad import Quantizer, Rule
from qgrad.nn.quantizers.observers import LeastSquares
from qgrad.nn.saved import compress as saving


@pytest.mark.parametrize("codec", [None, "int8"])
def test_flash_attention(codec):
    x = torch.empty(2, 2, 8, 8, dtype=torch.bfloat16, device="meta", requires_grad=True)
    with Waits() as waits, qgrad.compress_saved(codec) as saved:
        y = aten._scaled_dot_product_flash_attention(x * 1, x * 2, x * 3)[0]
    y.sum().backward()
    # The value and the output go from two bytes each to one, under a float32 scale.
    assert saved.original_bytes - saved.held_bytes == (0 if codec is None else 2 * (x.numel() - 4))
    assert waits.places == []


class Keeps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, odd, restored):
        ctx.save_for_backward(odd)
        ctx.restored = restored
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.restored += ctx.saved_tensors
        return gradient, None, None


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.complex64])
def test_odd_dtypes_are_held_as_they_are(dtype):
    odd, restored = torch.arange(1, 5).to(dtype), []
    with qgrad.compress_saved("int2") as saved:
        y = Keeps.apply(torch.ones(1, requires_grad=True), odd, restored)
    y.backward()
    assert torch.equal(restored[0].view(torch.uint8), odd.view(torch.uint8)) and saved.held_bytes == odd.nbytes


@pytest.mark.parametrize(("codec", "count", "expected"), [("int8", 2**20 - 1, 0), ("int8", 2**20, 2), (None, 2**20, 0)])
def test_only_many_integers_are_worth_a_wait(codec, count, expected):
    x, indices = torch.empty(9, device="meta", requires_grad=True), torch.empty(count, dtype=torch.long, device="meta")
    with Waits() as waits, qgrad.compress_saved(codec):
        x.index_select(0, indices)
    assert len(waits.places) == expected


class PoolsAsMPSDoes(TorchDispatchMode):
    """The gradient of max pooling goes to where the saved input is largest, whatever the indices say."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is aten.max_pool2d_with_indices_backward.default:
            args = *args[:-1], aten.max_pool2d_with_indices(*args[1:-1])[1]
        return function(*args, **(kwargs or {}))


def test_max_pooling_that_looks_at_its_input_again(monkeypatch):
    assert "mps" not in saving._POOLS_BY_INDICES
    monkeypatch.setattr(saving, "_POOLS_BY_INDICES", ())
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    with qgrad.compress_saved("int2"):
        y = functional.max_pool2d(x.relu(), 2)
    with PoolsAsMPSDoes():
        y.sum().backward()
    largest = x.view(2, 3, 4, 2, 4, 2).amax((3, 5)).repeat_interleave(2, 2).repeat_interleave(2, 3)
    assert torch.equal(x.grad, ((x == largest) & (x > 0)).float())


def devices_in(model):
    return {tensor.device.type for tensor in (*model.parameters(), *model.buffers())}


def network():
    rule = Rule(types=["Linear", "ReLU"], output="uint8")
    return qgrad.quantize_model(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), rule)


def test_calibration_puts_learned_scales_with_the_model(monkeypatch):
    monkeypatch.setattr(
        LeastSquares, "settle", lambda self, _: setattr(self, "reach", self.extremes)
    )  # it needs values
    model = network().to("meta")
    qgrad.calibrate(model, [torch.ones(2, 4)], "lsq", forward=lambda x: model[0](x.to("meta")))  # the ReLU never runs
    assert len(list(model.parameters())) == 4 and devices_in(model) == {"meta"}


@pytest.mark.filterwarnings("ignore:for .* copying from a non-meta")
@pytest.mark.parametrize("observer", ["minmax", "lsq"])
def test_loaded_ranges_join_a_layer_that_has_no_parameters(observer):
    state = qgrad.calibrate(network(), [torch.randn(9, 4)], observer).state_dict()
    model = network().to("meta")
    model.load_state_dict(state)
    with torch.inference_mode():
        model(torch.empty(2, 4, device="meta"))
    assert devices_in(model) == {"meta"} and not model[1].quantizers["output"].observer.reach.is_inference()


def test_a_quantizer_placed_after_the_move_follows_its_input():
    quantizer = Quantizer("uint8", observer="minmax")
    quantizer(torch.ones(3))
    quantizer(torch.empty(3, device="meta"))
    assert devices_in(quantizer) == {"meta"}


@pytest.mark.parametrize("kind", [nn.Linear, nn.ReLU])
def test_a_replacement_joins_the_models_device(kind):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.BatchNorm1d(2)).to("meta")
    qgrad.quantize_model(model, qgrad.Policy(replace={kind: lambda _: nn.PReLU()}))
    assert nn.PReLU in map(type, model) and all(each.is_meta for each in model.parameters())


def test_a_frozen_range_is_read_once_until_it_changes():
    block = nn.Sequential(nn.Sequential(nn.Linear(4, 4)))
    rules = {"block": Rule(match="0", output="uint8")}
    model = qgrad.quantize_model(block, qgrad.Policy(rules, default=Rule(output="uint8")))
    model, x = qgrad.calibrate(model, [torch.randn(9, 4)]).to("meta"), torch.empty(2, 4, device="meta")
    counts = []
    for changes in (False, False, True, False):
        if changes:
            model[0].quantizers["output"].observer.reach.mul_(2)
        with Waits() as waits:
            model(x)
        counts.append(len(waits.places))
    assert counts == [2, 0, 1, 0]
    assert copy.deepcopy(model)[0].quantizers["output"].observer._last_read is None
