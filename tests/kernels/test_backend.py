import os
import subprocess
import sys

import pytest
import torch
from support import assert_same

import qgrad


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_tracers_and_transforms_see_the_rounding(native):
    from torch.fx.experimental.proxy_tensor import make_fx

    def function(x):
        return qgrad.codec("q2.2")(x)

    x, expected = torch.tensor([0.3, 0.9]), torch.tensor([0.25, 1.0])
    assert_same(torch.jit.trace(function, torch.zeros(2))(x), expected)
    assert_same(make_fx(function)(torch.zeros(2))(x), expected)
    assert_same(torch.vmap(function)(x), expected)
    assert_same(function(torch._neg_view(-x)), expected)


def test_overwriting_is_seen_by_autograd(backend):
    weight = torch.nn.Parameter(torch.randn(3))
    loss = (weight * weight).sum()
    qgrad.codec("q2.2").overwrite(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def test_the_environment_forces_the_portable_back_end():
    result = python("import qgrad; print(qgrad.backend())", QGRAD_BACKEND="portable")
    assert (result.stdout, result.stderr) == ("portable\n", "")


def test_a_missing_extension_is_reported_once():
    code = "import sys; sys.modules['qgrad.kernels._native'] = None; import torch, qgrad\n"
    result = python(code + "for _ in range(2): print(qgrad.codec('q2.2')(torch.tensor(0.3)).item())", QGRAD_BACKEND="")
    assert result.stdout == "0.25\n0.25\n"
    assert result.stderr.count("slower portable") == 1


def test_import_is_light():
    heavy = {"hydra", "omegaconf", "wandb", "pandas", "torchvision", "sklearn", "torch._dynamo", "triton"}
    assert python(f"import sys, qgrad; print({heavy} & set(sys.modules))").stdout == "set()\n"
