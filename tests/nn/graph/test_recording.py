"""A recorded pass and a trace of the same model say the same of it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import qgrad
from qgrad import Rule
from qgrad.nn.graph.recording import record
from qgrad.nn.graph.tracing import Untraceable, traces
from qgrad.nn.operations import BY_FUNCTION, OPERATIONS, Kind

X = torch.linspace(-2, 2, 32).view(2, 4, 2, 2)


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.function = nn.Identity(), function

    def forward(self, x):
        return self.function(self.first(x))


KEEP_THE_GRID = [
    *(nn.Flatten(), nn.MaxPool2d(2), nn.ZeroPad2d(1), nn.Upsample(scale_factor=2), nn.PixelShuffle(2), nn.Dropout()),
    *(nn.ReLU(inplace=True), torch.relu, torch.clone, lambda x: x.mT, lambda x: x[:, 1:], lambda x: x.chunk(2, 1)[1]),
    *(lambda x: x.repeat_interleave(2, 1), lambda x: torch.cat([x, x.flip(1)]), lambda x: x.double()),
]
LEAVE_IT = [
    *(nn.AvgPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear"), nn.Hardtanh(-0.3, 0.3), torch.tanh),
    *(lambda x: functional.pad(x, (1, 1), value=0.3), lambda x: functional.dropout(x, 0.3), lambda x: x.mul_(0.3)),
    *(lambda x: (x[:, :1].mul_(0.3), x.clone())[1], lambda x: torch.cat([x, x * 0.3])),
]


@pytest.mark.parametrize("function", KEEP_THE_GRID + LEAVE_IT)
def test_the_graph_knows_whether_values_are_still_on_their_grid(function):
    model = qgrad.quantize_model(Between(function), Rule(match="first", output="q3.1")).eval()
    graph, y = record(model, (X.clone(),))
    is_on_the_grid = torch.equal(y * 2, (y * 2).round())
    assert graph.outputs[0].is_quantized == is_on_the_grid == (function in KEEP_THE_GRID)
    origins = traces(model)[0].outputs[0].origins
    assert all(origin.operation.name == "input" for origin in origins) == is_on_the_grid


def test_nodes_know_their_modules_and_their_readers():
    model = nn.Sequential(nn.Conv2d(4, 3, 1), nn.Sequential(nn.ReLU(), nn.Flatten()), nn.Linear(12, 5))
    for graph in (record(model, (X,))[0], traces(model)[0]):
        node, chain = graph.nodes[0], []
        while (node := graph.only_reader(node)) is not None:
            chain.append((node.path, node.operation.name))
        assert chain == [("0", "conv"), ("1.0", "relu"), ("1.1", "view"), ("2", "linear")]


def test_a_recording_holds_no_tensor_unless_asked():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    assert all(node.tensor is None for node in record(model, (X,))[0].nodes)
    graph, y = record(model, (X,), keeps_tensors=True)
    assert torch.equal(graph.outputs[0].tensor, y) and graph.outputs[0].shape == (2, 2)


@pytest.mark.parametrize("function", [lambda x: x if x.sum() > 0 else -x, lambda x: x * x if x.dim() == 4 else x])
def test_a_trace_does_not_guess_a_branch(function):
    with pytest.raises(Untraceable):
        traces(Between(function))


def test_each_function_in_the_table_is_one_of_torchs():
    homes = torch, torch.Tensor, functional, torch._C._nn, torch._C._special, torch._C._linalg
    known = {row for name, row in BY_FUNCTION.items() if any(hasattr(home, name) for home in homes)}
    assert {row.name for row in OPERATIONS if row not in known} == {"mc_dropout", "stochastic_depth"}
    assert all(row.products for row in OPERATIONS if row.kind is Kind.PRODUCT)
