"""The library on two ranks. Each check runs on both, in one start of torchrun."""

import copy
import io

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import qgrad


def exchanged(codec, gradients, steps=1, **options):
    """The gradients that this rank ends up with, step by step, if rank r's own is gradients[r]."""
    model = DistributedDataParallel(nn.Linear(gradients.shape[1], 1, bias=False))
    qgrad.GradientExchange(model, codec, **options)
    results = []
    for _ in range(steps):
        model.zero_grad()
        model(gradients[distributed.get_rank()]).backward()
        results.append(model.module.weight.grad[0].clone())
    return torch.stack(results)


def check_the_exchange_equals_bare_codec_calls():
    gradients = torch.randn(2, 101)
    for name in ("q2.3", "int4@16", "mxfp4", "nvfp4", "sign", "dyn8", "e3m2@tensor"):
        code = qgrad.codec(name)
        expected = torch.cat([code(code(half[0]) + code(half[1])) for half in (gradients / 2).tensor_split(2, dim=1)])
        assert torch.equal(exchanged(name, gradients, error_feedback=False)[0], expected), name
    assert torch.equal(exchanged(None, gradients, average=False)[0], gradients.sum(0))


def check_error_feedback_delivers_what_rounding_drops():
    gradients = torch.full((2, 8), 1 / 16)
    assert not exchanged("q4.0", gradients, steps=64, error_feedback=False).any()
    # Each rank's coding and the sum's hold back at most half a step of 1.
    assert ((exchanged("q4.0", gradients, steps=64).sum(0) - 4).abs() <= 1.5).all()


def check_an_overflow_on_one_rank_reaches_both():
    gradients = torch.ones(2, 8)
    gradients[1, 0] = torch.inf
    assert not exchanged("q4.4", gradients).isfinite().all()


def trained(model, sharded, reload=False, **options):
    """Both ranks get the same batches, so their mean gradient is that of one process."""
    from torch.distributed.fsdp import fully_shard

    if sharded:
        for module in (model[0], model):
            fully_shard(module)
    if options.get("weights") == "own":
        options["weights"] = model

    def new_optimizer():
        return qgrad.quantize_optimizer(torch.optim.AdamW(model.parameters(), 0.01), **options)

    optimizer = new_optimizer()
    torch.manual_seed(1)
    with qgrad.Meter() as meter:
        for step in range(4):
            optimizer.zero_grad()
            model(torch.randn(8, 24)).square().mean().backward()
            optimizer.step()
            if reload and step == 1:
                torch.save(optimizer.state_dict(), file := io.BytesIO())
                optimizer = new_optimizer()
                optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return [p.full_tensor() if sharded else p for p in model.parameters()], meter.summary()


def check_sharding_changes_no_result():
    output = qgrad.Quantizer("e4m3@tensor", "e5m2@tensor:sr")
    for weight, options in [
        ("int8@channel", {}),
        ("q2.10", {"weights": "own", "accumulator": "bf16:sr"}),
        ("smaq", {"weights": "own"}),  # a second coding would move them
        ("int4@tensor", {"grads": "int8@tensor:sr", "buffers": {"exp_avg": "dyn8", "exp_avg_sq": "udyn8:sr"}}),
        (None, {"weights": "bf16", "accumulator": "kahan"}),
        (None, {"weights": "q2.8:sr", "buffers": {"exp_avg": "dyn4:sr", "exp_avg_sq": "udyn4:sr"}, "packed": True}),
    ]:
        model = nn.Sequential(nn.Linear(24, 33), nn.ReLU(), nn.Linear(33, 5))
        qgrad.quantize_model(model, qgrad.Rule(weight=weight, output=output))
        expected, figures = trained(copy.deepcopy(model), False, **options)
        actual, sharded_figures = trained(copy.deepcopy(model), True, **options)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda text: f"{options}: {text}")  # noqa: B023
        assert sharded_figures == pytest.approx(figures), options
        actual, _ = trained(copy.deepcopy(model), True, reload=True, **options)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda text: f"reloaded {options}: {text}")  # noqa: B023


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]


@pytest.mark.slow
def test_two_ranks(tmp_path):
    from ranks import torchrun

    printed = torchrun(tmp_path, __file__).stdout
    assert [printed.count(check.__name__) for check in CHECKS] == [2] * 4


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    for check in CHECKS:
        torch.manual_seed(0)
        check()
        print(check.__name__, flush=True)
    distributed.destroy_process_group()
