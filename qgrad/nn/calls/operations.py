"""The operations that `ops` can name, however a model spells them, and what their operands are."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from qgrad.common.torch_private import base_of
from qgrad.nn.quantizers.straight_through import Axes

_POOLS = "{0}_pool1d {0}_pool2d {0}_pool3d adaptive_{0}_pool1d adaptive_{0}_pool2d adaptive_{0}_pool3d"
_SPELLINGS = {
    "add": "add radd iadd",
    "sub": "sub subtract rsub isub",
    "mul": "mul multiply rmul imul",
    "div": "div divide true_divide truediv rdiv rtruediv idiv itruediv",
    "cat": "cat concat concatenate",
    "mean": "mean",
    "matmul": "matmul rmatmul linalg_matmul mm bmm mv addmm baddbmm",
    "linear": "linear",
    "conv": "conv1d conv2d conv3d",
    "einsum": "einsum",
    "softmax": "softmax special_softmax",
    "log_softmax": "log_softmax special_log_softmax",
    "sigmoid": "sigmoid special_expit",
    **{name: name for name in ("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "softplus", "tanh")},
    **{name: name for name in ("hardtanh", "hardsigmoid", "hardswish")},
    "max_pool": " ".join(f"{name} {name}_with_indices" for name in _POOLS.format("max").split()),
    "avg_pool": _POOLS.format("avg"),
}
OPERATIONS = tuple(_SPELLINGS)
PRODUCTS = ("matmul", "linear", "conv", "einsum")
ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous")
KEEP_THE_GRID = {
    *("view", "view_as", "reshape", "flatten", "unflatten", "transpose", "permute", "movedim", "t", "__get__"),
    *("contiguous", "clone", "detach", "squeeze", "unsqueeze", "narrow", "select", "chunk", "split", "unbind"),
    *("expand", "__getitem__", "index_select", "repeat", "roll", "flip", "pad", "stack"),
}
"""The functions whose results hold only values of their first argument, and zeros."""

BY_FUNCTION_NAME = {
    name: operation
    for operation, spellings in _SPELLINGS.items()
    for spelling in spellings.split()
    for name in (spelling, f"{spelling}_", f"__{spelling}__")
}
_IN_PLACE = ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")
_KEYWORDS = ("input", "tensors", "other", "mat1", "batch1", "mat2", "batch2", "vec", "weight", "bias")
_KNOWN = {name: name for name in (*BY_FUNCTION_NAME, *ATTENTION, *CASTS)}


def known_name(function: Callable[..., Any]) -> str:
    """Its name if rules can reach it, and otherwise empty. The compiler takes a table's entry for a plain string."""
    return _KNOWN.get(getattr(function, "__name__", ""), "")


def is_among(x: object, tensors: Sequence[Tensor]) -> bool:
    """Whether `x` is one of `tensors` itself."""
    return any(x is each for each in tensors)


def is_a_parameter(x: Tensor, stand_ins: Sequence[Tensor] = ()) -> bool:
    """Whether `x` is a parameter, one of `stand_ins`, or a view of either, such as `weight.T`."""
    return any(isinstance(each, nn.Parameter) or is_among(each, stand_ins) for each in (x, base_of(x)))


class Operand(NamedTuple):
    """A float tensor among a call's arguments.

    Attributes:
        place: Its position or keyword, and its position within a list there.
    """

    tensor: Tensor
    place: tuple[int | str, int | None]
    is_bias: bool
    is_parameter: bool


class Call:
    """One call of a function, whose operands can be exchanged."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        args: Any,
        kwargs: dict[str, Any],
        stand_ins: Sequence[Tensor] = (),
    ) -> None:
        self.function, self.name, self.operation = function, name, BY_FUNCTION_NAME[name]
        self.args, self.kwargs = list(args), dict(kwargs)
        found = [(x, place) for x, place in self._tensors() if x.is_floating_point()]
        if name == "__rmatmul__":
            found.reverse()
        bias: tuple[int | str, ...] = (2, "bias") if self.operation in ("linear", "conv") else ()
        bias = (0, "input") if name.startswith(("addmm", "baddbmm")) else bias
        self.operands = [Operand(x, place, place[0] in bias, is_a_parameter(x, stand_ins)) for x, place in found]

    def _tensors(self) -> Iterator[tuple[Tensor, tuple[int | str, int | None]]]:
        named = [(keyword, self.kwargs[keyword]) for keyword in _KEYWORDS if keyword in self.kwargs]
        given: list[tuple[int | str, Any]] = [*enumerate(self.args), *named]
        for key, value in given:
            if isinstance(value, Tensor):
                yield value, (key, None)
            elif isinstance(value, list | tuple):
                yield from [(item, (key, at)) for at, item in enumerate(value) if isinstance(item, Tensor)]

    @property
    def factors(self) -> list[Operand]:
        """The operands without a bias."""
        return [operand for operand in self.operands if not operand.is_bias]

    @property
    def is_in_place(self) -> bool:
        """Whether it writes into its first argument."""
        if self.name in _IN_PLACE or (self.name.endswith("_") and not self.name.endswith("__")):
            return True
        return bool(self.kwargs.get("inplace"))  # torch hands it to a mode by keyword

    def replace(self, operand: Operand, tensor: Tensor) -> None:
        """Put `tensor` in the operand's place."""
        key, at = operand.place
        holder: Any = self.args if isinstance(key, int) else self.kwargs
        holder[key] = tensor if at is None else [tensor if i == at else each for i, each in enumerate(holder[key])]
        self.operands = [
            each._replace(tensor=tensor) if each.place == operand.place else each for each in self.operands
        ]

    def run(self) -> Any:
        """Call the function."""
        return self.function(*self.args, **self.kwargs)

    def axes_of(self, x: Tensor, factor: int | None = None, is_parameter: bool = False) -> Axes:
        """Blocks run along the axis that a product sums over, and otherwise along the features."""
        if self.operation == "matmul" and factor == 1 and x.dim() > 1:
            return -2, -1 if is_parameter else -2
        if self.operation == "matmul" and factor == 0 and is_parameter and x.dim() > 1:
            return -1, -2
        if self.operation in ("linear", "conv") and factor == 1 and is_parameter:
            return int(x.dim() > 1), 0
        is_last = self.operation in ("matmul", "linear", "einsum", "softmax", "log_softmax")
        is_spatial = self.operation in ("conv", "max_pool", "avg_pool")
        axis = 1 if not is_last and x.dim() >= (3 if is_spatial else 4) else -1
        return axis, axis
