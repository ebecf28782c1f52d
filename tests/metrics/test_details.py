"""Histograms of exponents, lost updates by parameter, and the narrow accumulator's figures."""

import collections
import math

import pytest
import torch
from torch import nn

import qgrad
from qgrad.metrics.details import Agreement


def histogram(row):
    return {row["first_exponent"] + at: count for at, count in enumerate(row["exponent_counts"]) if count}


def row_of(x, codec="q4.4"):
    with qgrad.Meter() as meter:
        qgrad.Quantizer(codec)(x)
    return meter.by_site()[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[3:, ::2], lambda x: x[:1].expand(5, -1)])
def test_a_small_tensors_histogram_is_exact(dtype, view):
    x = view((torch.randn(20, 30) * 10 ** (3 * torch.randn(20, 30))).relu().neg().to(dtype))
    assert histogram(row_of(x)) == collections.Counter(math.frexp(v)[1] - 1 for v in x.flatten().tolist() if v)


def test_the_ends_of_a_histogram_and_of_the_format():
    row = row_of(torch.tensor([0, -0.0, 1e-44, 1, 3e38, math.inf, -math.inf, math.nan]))
    assert (histogram(row), row["not_finite"]) == ({-127: 1, 0: 1, 127: 1}, 3 / 8)
    assert (row["smallest"], row["largest"], row["is_scaled"]) == (1 / 16, 8 - 1 / 16, False)
    row = row_of(torch.zeros(3), "e4m3@tensor")
    assert (row["first_exponent"], row["exponent_counts"], row["largest"], row["is_scaled"]) == (None, [], 448, True)
    assert row_of(torch.ones(3), "smaq")["largest"] is None


def test_a_large_tensors_sample_meets_every_channel():
    counts = histogram(row_of(2.0 ** torch.arange(16).repeat(4096, 1)))
    assert counts == pytest.approx(dict.fromkeys(range(16), 4096), rel=0.02)


@pytest.mark.parametrize("accumulator", [None, "q4.1"])
def test_lost_updates_by_parameter_and_weights_before_their_rounding(accumulator):
    a, b = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(2))
    sgd = torch.optim.SGD([("a", a), ("b", b)], lr=1)
    optimizer = qgrad.quantize_optimizer(sgd, weights="q4.0", accumulator=accumulator)
    a.grad, b.grad = torch.tensor([0, 0.125, 0.125, 1]), torch.tensor([1.0, 2.0])
    with qgrad.Meter() as meter:
        optimizer.step()
    rows = [row for row in meter.by_site() if row["lost_updates"] is not None]
    role = "accumulator" if accumulator else "weight"
    assert [(row["path"], row["role"], row["lost_updates"]) for row in rows] == [("a", role, 2 / 3), ("b", role, 0)]
    assert histogram(rows[0]) == {-3: 2, 0: 1}


@pytest.mark.parametrize(
    ("terms", "accumulate", "chunk", "overflow", "swamping"),
    [
        ([[1, 1.5], [1, 0.5]], "q2.4:wrap", None, 1 / 2, 0),
        ([[1.5, 1.5, -1.5]], "q2.4:wrap", None, 0, 0),  # it comes back
        ([[1.5, 1.5, -1.5]], "q2.4", None, 1, 0),
        ([[1.5, -1.5, 1.5, 1.5, -1.5, -1.5]], "q2.4", 2, 1, 0),
        ([[1, 1 / 64, 0, 1 / 8]], "q2.4", None, 0, 1 / 3),
        ([[1] * 4096], "fp16", None, 0, 1 / 2),  # it stalls at 2048
        ([[1] * 4096], "fp16", 64, 0, 0),
        ([[2048, 2048, 0.5, 0.5]], "fp16", 2, 0, 1 / 2),  # the second chunk as a whole
    ],
)
def test_overflow_and_swamping(terms, accumulate, chunk, overflow, swamping):
    terms = torch.tensor(terms, dtype=torch.float32)
    with qgrad.Meter() as meter:
        qgrad.matmul(terms, torch.ones(terms.shape[1]), accumulate, chunk)
    assert meter.summary() == {"numerics/sum_overflow": overflow, "numerics/sum_swamping": swamping}
    assert [(row["overflow"], row["swamping"]) for row in meter.by_site()] == [(overflow, swamping)]


def test_a_layers_three_sums_are_sites_that_change_no_bit_and_no_size():
    model = qgrad.quantize_model(nn.Sequential(nn.Linear(40, 50, bias=False)), qgrad.Rule(accumulate="q1.8:sr:wrap"))
    x = torch.randn(60, 40, requires_grad=True)

    def gradient():
        torch.manual_seed(1)
        return torch.autograd.grad(model(x).square().sum(), [x, model[0].weight]), torch.rand(1)

    with qgrad.Meter() as meter:
        measured = gradient()
    torch.testing.assert_close(measured, gradient(), rtol=0, atol=0)
    rows, exact = meter.by_site(), x @ model[0].weight.T
    assert [(row["path"], row["role"], row["tag"]) for row in rows] == [
        ("0", "accumulate", f"sum_{matmul}") for matmul in ("output", "input_grad", "weight_grad")
    ]
    assert rows[0]["overflow"] == pytest.approx((exact.abs() > 1).float().mean().item(), abs=0.002)
    assert "compression/ratio" not in meter.summary()


def test_sums_carry_the_details_and_an_older_checkpoints_load():
    with qgrad.Meter() as meter:
        qgrad.matmul(torch.ones(3), torch.ones(3), "q2.4")
    twice, older = qgrad.Meter(), qgrad.Meter()
    for _ in range(2):
        twice.add_sums(meter.sums())
    older.add_sums({key: meter.sums()[key] for key in ("by_site", "by_tag", "updates")})
    assert (histogram(twice.by_site()[0]), twice.summary()["numerics/sum_overflow"]) == ({1: 2}, 1)
    assert older.by_site()[0].keys() == meter.by_site()[0].keys()


def test_a_comparison_that_is_not_finite_is_left_out_of_the_sums():
    meter = qgrad.Meter()
    for sums in ([math.nan] * 4, [3, 25, 1, 20], [math.inf] * 4):  # g = (3, 4) and f = (1, 0)
        meter._add_agreements({"w": Agreement(*sums)})
    figures = {"grad_cosine": 0.6, "grad_error": math.sqrt(20), "grad_slope": 3}
    assert meter.summary() == {f"numerics/{name}": value for name, value in figures.items()}
    assert {name: meter.by_site()[0][name] for name in figures} == figures
