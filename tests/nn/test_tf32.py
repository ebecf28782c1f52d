"""The warning of TF32, on fake CUDA tensors."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from qgrad import Matmuls, Operand, Quantizer, Rule, quantize_model, recover, set_policy
from qgrad.nn.layers import tf32

ROTATED = Matmuls(output=(Operand("e4m3", hadamard=4), Operand("e4m3", hadamard=4)))


@pytest.fixture
def card(monkeypatch):
    card = SimpleNamespace(major=9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(tf32, "_told", set())
    yield card
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.fp32_precision = True, "none"


def conv(**options):
    return nn.Conv1d(4, 4, 3, **options)


def linear(**options):
    return nn.Linear(4, 4, **options)


def told(make, rule, device="cuda", dtype=torch.float32):
    """The warnings of two calls to each of two layers."""
    layers = [quantize_model(make(device="meta", dtype=dtype), rule) for _ in range(2)]
    with FakeTensorMode(), torch.no_grad(), warnings.catch_warnings(record=True, action="always") as caught:
        for layer in layers:
            for name, parameter in list(layer.named_parameters()):
                setattr(layer, name, nn.Parameter(torch.empty(parameter.shape, device=device, dtype=dtype), False))
        for layer in 2 * layers:
            layer(torch.empty(2, 4, 4, device=device, dtype=dtype))
    return [str(warning.message) for warning in caught if "TF32" in str(warning.message)]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (Rule(output="q4.12"), 1),
        (Rule(weight="q4.9"), 1),
        (Rule(weight="q4.8"), 0),  # a sign, and the 11 bits that TF32 keeps
        (Rule(input="uq4.8"), 1),
        (Rule(weight="fp16"), 0),
        (Rule(weight="e5m11"), 1),
        (Rule(weight="e4m3", output="bf16"), 0),
        (Rule(output=Quantizer("e4m3", "int16")), 1),
    ],
)
def test_a_convolution_warns_once_if_a_codec_is_finer(card, rule, expected):
    found = told(conv, rule)
    assert len(found) == expected and all("torch.backends.cudnn.allow_tf32 = False" in text for text in found)


def test_no_warning_without_tf32(card):
    fine = Rule(output="q4.12")
    assert told(linear, fine) == told(linear, Rule(matmuls="bf16")) == []  # matmuls are in float32 by default
    assert told(conv, fine, "cpu") == told(conv, fine, dtype=torch.float64) == told(conv, fine, dtype=torch.half) == []
    card.major = 7
    assert told(conv, fine) == []
    card.major, torch.backends.cudnn.allow_tf32 = 8, False
    assert told(conv, fine) == []


@pytest.mark.parametrize(
    ("make", "rule", "dtype"),
    [(linear, Rule(output="q4.12"), torch.float32), (linear, Rule(matmuls="bf16"), torch.bfloat16)],
)
def test_matmuls_warn_once_they_are_in_tf32(card, make, rule, dtype):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    (text,) = told(make, rule, dtype=dtype)
    assert 'torch.backends.cuda.matmul.fp32_precision = "ieee"' in text


@pytest.mark.parametrize(
    ("layer", "rule", "kind"),
    [
        (nn.ConvTranspose2d(1, 1, 1), Rule(weight="q4.12"), "conv"),
        (nn.LSTM(2, 2), Rule(weight="q4.12"), "rnn"),
        (nn.GRUCell(2, 2), Rule(weight="q4.12"), "matmul"),
        (nn.MultiheadAttention(2, 1), Rule(weight="q4.12"), "matmul"),
        (conv(), Rule(weight="nf4", output="int8"), None),
        (nn.BatchNorm1d(2), Rule(weight="q4.12"), None),
        (conv(), Rule(matmuls="fp8"), "matmul"),
        (conv(), Rule(accumulate="fp16", output="q4.12"), None),
        (conv(), Rule(accumulate="fp16", matmuls=ROTATED), None),
    ],
)
def test_which_switch_a_layer_follows(layer, rule, kind):
    assert (quantize_model(layer, rule).tf32_exposure or [None])[0] == kind
    assert set_policy(layer, Rule(weight="e4m3")).tf32_exposure is None
    assert "tf32_exposure" not in vars(recover(layer))


def test_it_warns_from_within_one_graph(card):
    def forward(x):
        tf32.check_result((x + 1, None), ("conv", "a codec"), False)
        return x * 2

    torch.compiler.reset()
    with FakeTensorMode():
        x = torch.empty(2, device="cuda")
    with pytest.warns(UserWarning, match="disturbs a codec"), x.fake_mode:
        assert torch.compile(forward, fullgraph=True, backend="eager")(x).is_cuda
