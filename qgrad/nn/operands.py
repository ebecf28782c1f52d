"""Codes one operand of one of a layer's matmuls."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from qgrad.codecs.base import Codec
from qgrad.codecs.ranged import Ranged
from qgrad.codecs.square import Square
from qgrad.metrics import meter, overflow
from qgrad.metrics.site import Site
from qgrad.nn.quantizer import Quantizer
from qgrad.nn.recipes import Operand

_TAGS = {"input": "activation", "weight": "weight", "grad": "activation_grad"}


class History(nn.Module):
    """The largest magnitudes of an operand's latest steps, newest first. Zero stands for none.

    A step ends with a backward pass, but its maximum joins the others only when the next step begins. So a
    checkpoint that recomputes the forward pass finds the scale that the pass had.
    """

    maxima: Tensor
    latest: Tensor
    ended: Tensor
    has_run_alone = False
    """Whether a step has begun on this rank since the ranks last reduced their maxima."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.register_buffer("maxima", torch.zeros(length))
        self.register_buffer("latest", torch.zeros(()))
        self.register_buffer("ended", torch.zeros((), dtype=torch.bool))

    def begin_step(self) -> None:
        """File the maximum of the last step, if that has ended."""
        self.has_run_alone = True
        shifted = torch.cat([self.latest[None], self.maxima[:-1]])
        self.maxima.copy_(torch.where(self.ended & (self.latest > 0), shifted, self.maxima))
        self.latest.masked_fill_(self.ended, 0)
        self.ended.fill_(False)

    def reach(self, x: Tensor, training: bool) -> Tensor:
        """The range to code `x` in: its own, until there is a history."""
        own = x.nan_to_num(0.0, 0.0, 0.0).abs_().amax().float()
        if training:
            self.latest.copy_(torch.maximum(self.latest, own))
        earlier = self.maxima.amax().float()
        return torch.where(earlier > 0, earlier, own).expand(2, 1)

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        """Follow the model's device but not its dtype: float16 cannot hold the maxima of gradients."""
        return super()._apply(lambda x: moved if (moved := fn(x)).dtype == x.dtype else x.to(moved.device))


class MatmulSite(Quantizer):
    """A site within a layer's matmuls. No observer watches it."""

    def __init__(self, path: str, role: str, forward: Codec | None, backward: Codec | None, options: str) -> None:
        super().__init__(forward, backward)
        self.path, self.role, self.options = path, role, options

    @property
    def site(self) -> Site:
        return Site(self.path, self.role, self.forward_codec, self.backward_codec, options=self.options)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [str(self.forward_codec or self.backward_codec), self.options]))


class OperandSite(MatmulSite):
    """Codes the `tensor` (input, weight or grad) that goes into `matmul`."""

    def __init__(self, path: str, matmul: str, tensor: str, operand: Operand) -> None:
        codec: Any = operand.codec
        options = [
            operand.square and f"{codec.scale}x{codec.scale} blocks",
            operand.hadamard and f"hadamard {operand.hadamard}",
            operand.history and f"history {operand.history}",
        ]
        forward, backward = (codec, None) if matmul == "output" else (None, codec)
        super().__init__(path, f"{matmul}.{tensor}", forward, backward, ", ".join(map(str, filter(None, options))))
        self.codec: Any = Square(codec) if operand.square else codec
        self.tensor = tensor
        self.history = None if operand.history is None else History(operand.history)

    def code(self, x: Tensor, summed: int, weight: Tensor, training: bool) -> Tensor:
        """Code matrices that are to be summed along the axis `summed`, which in a batch of them is the last."""
        codec, axis, shape = self.codec, summed, x.shape
        if self.history is not None and x.numel():
            codec = Ranged(codec, self.history.reach(x, training))
        if self.codec.grouping == "channel":  # one scale for each sum
            x, axis = x.flatten(0, -2), -3 - summed
        coded = codec(x, None, axis)
        if meter.active:
            self._measure(codec, x, coded, axis, weight if self.tensor == "weight" else None)
        if self.tensor == "grad" and not is_compiling() and overflow.watchers:
            overflow.report(codec, x, axis)
        return coded.reshape(shape)

    @torch._disable_dynamo
    def _measure(self, codec: Codec, x: Tensor, coded: Tensor, axis: int, parameter: Tensor | None) -> None:
        backward = meter.backward_pass()
        if self.forward_codec is None or backward is None:  # otherwise a checkpoint is recomputing what was counted
            occasion = backward or meter.forward_pass()
            meter.record(self.site, _TAGS[self.tensor], codec, x, coded, axis, parameter, occasion)
