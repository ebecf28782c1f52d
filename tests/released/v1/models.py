"""Quantized models, as a user of the release built them. Their pickles import this module by its name."""

from dataclasses import dataclass

import torch
from released.v1.inputs import filled, noise
from torch import nn

import qgrad
from qgrad import Matmuls, Operand, Policy, Quantizer, Rule

ROWS, SEQUENCE, LINE, IMAGE, VOLUME = (3, 4), (2, 3, 4), (2, 2, 4), (2, 2, 4, 4), (2, 2, 2, 2, 4)
SPATIAL = {1: LINE, 2: IMAGE, 3: VOLUME}
INDICES = "indices"


class SideBySide(nn.Module):
    """Runs each layer on inputs of its own, so that a last bit that tips one rounding spreads no further."""

    def __init__(self, **layers):
        super().__init__()
        self.shapes = {name: shapes for name, (_, *shapes) in layers.items()}
        for name, (layer, *_) in layers.items():
            self.add_module(name, layer)

    def inputs(self, seed):
        def make(shape, *place):
            if shape == INDICES:
                return torch.tensor([[0, 3, 1], [4, 4, 2]])
            return (noise(shape, (seed, *place)) * 2).requires_grad_()

        return {
            name: [make(shape, name, at) for at, shape in enumerate(shapes)] for name, shapes in self.shapes.items()
        }

    def forward(self, **inputs):
        return {name: self.get_submodule(name)(*arguments) for name, arguments in inputs.items()}


class OwnLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


class OwnConv(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) * 2


class OwnAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return x + self.offset


class Gate(Shift):
    def forward(self, x):
        return x * self.offset


@qgrad.nn.register_layer(Gate)
class QuantizedGate(qgrad.nn.QuantizedLayer):
    @classmethod
    def parameter_roles(cls, layer):
        return {"offset": "weight"}


class Square(nn.Module):
    def forward(self, x):
        return x * x

    def to_quantized(self, quantizers):
        return nn.Sequential(Square(), quantizers["output"])


class Latest(qgrad.nn.Observer):
    def update(self, rows, extremes):
        self.reach = extremes


@dataclass(frozen=True)
class Steps(qgrad.Codec):
    count: int = 4

    def round_trip(self, x, key, axis):
        return (x.detach() * self.count).round() / self.count

    def size_bits(self, x, axis=None):
        return 8 * x.numel()


def eighths(x):
    return (x * 8).round() / 8


ROLES = {"weight": "int4@channel", "bias": "q2.4", "input": "e4m3", "output": Quantizer("q5.3", "e5m2")}
EVERY_LAYER = Rule(match="*", **ROLES)


def _in_every_dimension(names, *arguments):
    return {
        f"{name}{n}d": (getattr(nn, f"{name}{n}d")(*arguments), shape) for name in names for n, shape in SPATIAL.items()
    }


def _named(model, **roles):
    """Reaches the layers without parameters too."""
    return qgrad.quantize_model(model, Rule(match=list(model.shapes), **roles))


def products(seed):
    model = SideBySide(
        linear=(nn.Linear(4, 3), ROWS),
        tied=(nn.Linear(4, 3, bias=False), ROWS),
        bilinear=(nn.Bilinear(4, 4, 2), ROWS, ROWS),
        embedding=(nn.Embedding(5, 4), INDICES),
        bag=(nn.EmbeddingBag(5, 4), INDICES),
        **_in_every_dimension(["Conv", "ConvTranspose"], 2, 2, 2),
    )
    model.tied.weight = model.linear.weight
    return qgrad.quantize_model(filled(model, seed), EVERY_LAYER)


def norms(seed):
    model = SideBySide(
        layer=(nn.LayerNorm(4), ROWS),
        rms=(nn.RMSNorm(4), ROWS),
        group=(nn.GroupNorm(1, 2), IMAGE),
        sync=(nn.SyncBatchNorm(2), IMAGE),
        **_in_every_dimension(["BatchNorm", "InstanceNorm"], 2),
    )
    return _named(filled(model, seed), weight="q2.3", output=Quantizer("int4@channel", "e5m2"))


def pools(seed):
    model = SideBySide(
        add=(qgrad.nn.Add(), ROWS, ROWS),
        relu=(nn.ReLU(), ROWS),
        **_in_every_dimension(["MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool"], 2),
        **_in_every_dimension(["LPPool"], 2, 2),
        **_in_every_dimension(["Dropout"], 0.0),
    )
    return _named(model, output=Quantizer("e2m1@channel", "e5m2"))


def recurrent(seed):
    model = SideBySide(
        rnn=(nn.RNN(4, 3), SEQUENCE),
        gru=(nn.GRU(4, 2, bidirectional=True), SEQUENCE),
        lstm=(nn.LSTM(4, 3, proj_size=2), SEQUENCE),
        rnn_cell=(nn.RNNCell(4, 4), ROWS, ROWS),
        gru_cell=(nn.GRUCell(4, 3), ROWS),
        lstm_cell=(nn.LSTMCell(4, 3), ROWS),
    )
    return qgrad.quantize_model(filled(model, seed), EVERY_LAYER)


def attention(seed):
    model = SideBySide(
        attention=(nn.MultiheadAttention(4, 2), SEQUENCE, SEQUENCE, SEQUENCE),
        cross=(nn.MultiheadAttention(4, 2, kdim=2, vdim=2), SEQUENCE, (2, 3, 2), (2, 3, 2)),
        encoder=(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True), 1), SEQUENCE),
    )
    return qgrad.quantize_model(filled(model, seed), EVERY_LAYER)


def own_classes(seed):
    model = SideBySide(
        linear=(OwnLinear(4, 3), ROWS),
        conv=(OwnConv(2, 2, 2), IMAGE),
        attention=(OwnAttention(4, 2), SEQUENCE),
        shift=(Shift(), ROWS),
        gate=(Gate(), ROWS),
        square=(Square(), ROWS),
        block=(nn.Sequential(nn.Linear(4, 3), Quantizer("q3.2", tag="probe"), nn.ReLU()), ROWS),
    )
    rules = {
        "shift": Rule(types=Shift, match="shift", parameters={"offset": Steps(8)}, output=eighths),
        "whole": Rule(match=["square", "block"], output=Quantizer("q2.3", "e5m2", zero_clipped_grad=True)),
    }
    return qgrad.quantize_model(filled(model, seed), Policy(rules, default=Rule(**ROLES)))


def hugging_face(seed):
    from transformers.pytorch_utils import Conv1D

    model = SideBySide(roles=(Conv1D(3, 4), ROWS), recipe=(Conv1D(3, 4), ROWS))
    policy = Policy({"recipe": Rule(match="recipe", matmuls="mxfp8")}, default=Rule(**ROLES))
    return qgrad.quantize_model(filled(model, seed), policy)


def _linears_under(rules, seed, shape=ROWS, outputs=3):
    model = SideBySide(**{name: (nn.Linear(shape[-1], outputs), shape) for name in rules})
    policy = Policy({name: Rule(match=name, **settings) for name, settings in rules.items()})
    return qgrad.quantize_model(filled(model, seed), policy)


def codecs(seed):
    weights = {
        "fixed_point": qgrad.FixedPoint(2, 3, overflow="wrap"),
        "integer": qgrad.Integer(4, signed=False, scale=16),
        "minifloat": qgrad.Minifloat(3, 2, bias=5, specials="none"),
        "codebook": qgrad.Codebook([-1, -0.25, 0.5, 1]),
        "sign": qgrad.Sign("channel"),
        "smaq": qgrad.SmaQ(rounding="nearest"),
        "s2fp8": qgrad.S2FP8(),
        "nf4": Quantizer("nf4@8", axis=0),
        "mxfp4": "mxfp4",
        "nvfp4": "nvfp4",
    }
    return _linears_under({name: {"weight": codec} for name, codec in weights.items()}, seed, (3, 20))


def watching(seed):
    observers = {
        "minmax": "minmax",
        "moving_average": {"kind": "moving_average", "momentum": 0.25},
        "percentile": {"kind": "percentile", "percentile": 90},
        "histogram": "histogram",
        "lsq": "lsq",
        "own": Latest(),
    }
    rules = {name: {"output": Quantizer("uint4", observer=observer)} for name, observer in observers.items()}
    rules["lsq"]["weight"] = Quantizer("int4@channel", observer="lsq")
    rules["minmax"]["input"] = Quantizer("int4@channel", observer="minmax")
    rules["plain"] = {"output": "int4"}
    return _linears_under(rules, seed)


def calibrated(seed):
    model = watching(seed)
    qgrad.calibrate(model, [model.inputs((seed, "calibration"))])
    return model


def recipes(seed):
    weight = Operand("int4@16", square=True)
    own = Matmuls(
        output=(Operand("e4m3@tensor", history=4), weight),
        input_grad=("e5m2@channel", weight),
        weight_grad=(Operand("mxfp4", hadamard=16), Operand(None, hadamard=16)),
    )
    named = {name: name for name in ("bf16", "fp8", "mxfp8", "nvfp4_nearest")}
    return _linears_under({name: {"matmuls": recipe} for name, recipe in (named | {"own": own}).items()}, seed, (6, 20))


def accumulators(seed):
    model = SideBySide(
        linear=(nn.Linear(4, 3), ROWS),
        own=(OwnLinear(4, 3), ROWS),
        conv=(nn.Conv2d(2, 2, 2, groups=2), IMAGE),
        attention=(OwnAttention(4, 2), SEQUENCE),
    )
    rules = {"chunked": Rule(match="linear", accumulate="q5.3", chunk=2)}
    return qgrad.quantize_model(filled(model, seed), Policy(rules, default=Rule(matmuls="mxfp8", accumulate="e5m3")))


def stochastic_gradients(seed):
    rules = {name: {"matmuls": name} for name in ("mxfp4", "nvfp4")}
    return _linears_under(rules | {"roles": {"output": Quantizer("q4.3", "q2.3:sr")}}, seed, (6, 20))


def stochastic_outputs(seed):
    model = SideBySide(
        dropout=(nn.Dropout(0.25), ROWS),
        linear=(nn.Linear(4, 3), ROWS),
        norm=(nn.BatchNorm2d(2), IMAGE),
        **_in_every_dimension(["Dropout"], 0.25),
    )
    kinds = ["Dropout", "Dropout1d", "Dropout2d", "Dropout3d"]
    rules = {"dropout": Rule(types=kinds, output="q4.2"), "norm": Rule(match="norm", output="smaq:bn")}
    policy = Policy(rules, Rule(weight="q2.3:sr", accumulate="e5m3:sr"), dict.fromkeys(kinds, "mc_dropout"))
    return qgrad.quantize_model(filled(model, seed), policy)


def unfolded(seed):
    block = nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2), nn.Dropout(0.0))
    return filled(SideBySide(block=(block, IMAGE)), seed)


def folded(seed):
    policy = Policy(default=Rule(**ROLES), replace={"Dropout": "mc_dropout"}, fold_bn=True)
    return qgrad.quantize_model(unfolded(seed), policy, keep_original=True)


MODELS = {
    build.__name__: build
    for build in (
        *(products, norms, pools, recurrent, attention, own_classes, hugging_face, codecs, watching, calibrated),
        *(recipes, accumulators, stochastic_gradients, stochastic_outputs, folded),
    )
}
PACKED = ["products", "codecs", "calibrated"]


def _tensors_in(returned):
    return [x for part in returned for x in _tensors_in(part)] if isinstance(returned, tuple) else [returned]


def one_pass(model, seed):
    """Each layer's outputs, and the gradients of its inputs and parameters, as one vector each."""
    torch.manual_seed(0)
    inputs = model.inputs(seed)
    results = {}
    model.zero_grad()
    for name, returned in model(**inputs).items():
        output = torch.cat([x.flatten() for x in _tensors_in(returned)])
        output.backward(noise(output.shape, (seed, name, "gradient")))
        parameters = [parameter for _, parameter in sorted(model.get_submodule(name).named_parameters())]
        gradients = [x.grad.flatten() for x in (*inputs[name], *parameters) if x.grad is not None]
        results |= {f"{name}: outputs": output.detach(), f"{name}: gradients": torch.cat(gradients)}
    model.zero_grad()
    return results


def two_passes(model):
    """The results of a pass in training mode, and the outputs of one in eval mode, which reads what that left."""
    trained, scored = one_pass(model.train(), "training"), one_pass(model.eval(), "eval")
    return trained | {f"{key} in eval": value for key, value in scored.items() if key.endswith("outputs")}


def site_names(model):
    return sorted(f"{site.path} {site.role} {site.parameter}" for site in qgrad.sites(model))
