"""Codes one operand of one of a product's matmuls."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from qgrad.codecs.base import Codec
from qgrad.codecs.names.building import CodecLike, optional_codec
from qgrad.errors import SettingError
from qgrad.metrics.reporting import is_heard, report
from qgrad.metrics.site import Site
from qgrad.nn.products.recipes import Operand
from qgrad.nn.quantizers.quantizer import Quantizer
from qgrad.nn.quantizers.ranges import History

_TAGS = {"input": "activation", "weight": "weight", "grad": "activation_grad"}


class MatmulSite(Quantizer):
    """A site within a product's matmuls: the accumulator's. No observer watches it."""

    def __init__(self, path: str, role: str, forward: Codec | None, backward: Codec | None, options: str) -> None:
        super().__init__()
        self.forward_codec, self.backward_codec = forward, backward
        self.path, self.role, self.options = path, role, options

    @property
    def site(self) -> Site:
        return Site(self.path, self.role, self.forward_codec, self.backward_codec, options=self.options)

    @property
    def can_be_calibrated(self) -> bool:
        return False

    def _set_codecs(self, forward: CodecLike | None, backward: CodecLike | None) -> None:
        if "options" in vars(self):
            self._change(optional_codec(forward), optional_codec(backward))

    def _change(self, forward: Codec | None, backward: Codec | None) -> None:
        if forward != self.forward_codec and backward == self.backward_codec:
            backward = forward
        if forward is None or forward != backward or not forward.can_hold_sums:
            raise SettingError(
                f"'{self.path}' has one accumulator for both passes, in plain fixed point or a minifloat."
            )
        self.forward_codec = self.backward_codec = forward

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [str(self.forward_codec or self.backward_codec), self.options]))


class SumSite(MatmulSite):
    """The accumulator of one of the three matmuls."""

    def __init__(self, path: str, matmul: str, codec: Codec, options: str) -> None:
        forward, backward = (codec, None) if matmul == "output" else (None, codec)
        super().__init__(path, f"{matmul}.accumulate", forward, backward, options)

    def _change(self, forward: Codec | None, backward: Codec | None) -> None:
        way, codec, other = ("forward", forward, backward) if self.forward_codec else ("backward", backward, forward)
        if codec is None or other is not None or not codec.can_hold_sums:
            raise SettingError(
                f"{self.role} of '{self.path}' has one codec, as {way}: plain fixed point or a minifloat."
            )
        self.forward_codec, self.backward_codec = forward, backward


class OperandSite(MatmulSite):
    """Codes the `tensor` (input, weight or grad) that goes into `matmul`."""

    def __init__(self, path: str, matmul: str, tensor: str, operand: Operand) -> None:
        codec: Any = operand.codec
        options = [
            operand.square and f"{codec.scale}x{codec.scale} blocks",
            operand.hadamard and f"hadamard {operand.hadamard}",
            operand.fresh_signs and "fresh signs",
            operand.from_forward and "from forward",
            operand.history and f"history {operand.history}",
        ]
        forward, backward = (codec, None) if matmul == "output" else (None, codec)
        super().__init__(path, f"{matmul}.{tensor}", forward, backward, ", ".join(map(str, filter(None, options))))
        self.codec: Codec = codec.in_squares() if operand.square else codec
        self.tensor = tensor
        self.history = None if operand.history is None else History(operand.history)

    def _change(self, forward: Codec | None, backward: Codec | None) -> None:
        way, codec, other = ("forward", forward, backward) if self.forward_codec else ("backward", backward, forward)
        if codec is None or other is not None:
            raise SettingError(f"{self.role} of '{self.path}' has one codec: give it as {way}, with fp32 for none.")
        is_square = self.codec != (self.forward_codec or self.backward_codec)
        length = None if self.history is None else len(self.history.maxima)
        Operand(codec, square=is_square, history=length)  # it checks them
        self.forward_codec, self.backward_codec = forward, backward
        self.codec = (codec.in_squares() if is_square else None) or codec

    def code(self, x: Tensor, summed: int, weight: Tensor | None, training: bool) -> Tensor:
        """Code matrices that are to be summed along the axis `summed`, which in a batch of them is the last.

        `weight` is the product's second factor, if that is a parameter.
        """
        if self.seen is None and self.tensor == "weight" and weight is None and not is_compiling():
            self.seen = tuple(x.shape), (summed, summed)  # of an activation in a weight's place
        if summed == -2 and not self.codec.takes_an_axis:
            return self.code(x.mT.contiguous(), -1, weight, training).mT
        codec, axis, shape = self.codec, summed, x.shape
        if self.history is not None and (ends := self.history.range_for(x, training)) is not None:
            codec = codec.with_range(ends)
        if self.codec.grouping == "channel":  # one scale for each sum
            x, axis = x.flatten(0, -2), -3 - summed
        coded = codec(x, None, axis)
        if is_heard():
            parameter = weight if self.tensor == "weight" else None
            tag = "activation" if self.tensor == "weight" and weight is None else _TAGS[self.tensor]
            when: Any = "backward" if self.forward_codec is None else "forward"
            report(self.site, tag, when, codec, x, coded, axis, parameter=parameter, is_gradient=self.tensor == "grad")
        return coded.reshape(shape)
