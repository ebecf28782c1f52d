"""Sites: the places in a model or an optimizer at which a tensor is coded."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor, nn

from qgrad.codecs.base import Codec


class Address(NamedTuple):
    """Where a site is. It stays the same when the site's codecs change."""

    path: str
    role: str
    parameter: str | None = None


@dataclass(frozen=True)
class Site:
    """One quantized tensor: its address, and the codecs that it has now.

    Attributes:
        path: The layer's path in the model; in an optimizer, the parameter's name.
        role: weight, bias, input or output; a matmul and its operand, such as weight_grad.input; accumulate; a
            call and its tensor, such as add0.output; or in an optimizer, the tag of its metrics.
        forward: The codec of the values.
        backward: The codec of their gradient.
        parameter: The name of the layer's parameter, if the tensor is one.
        options: What else is done to an operand of a matmul, in words.
    """

    path: str
    role: str
    forward: Codec | None = None
    backward: Codec | None = None
    parameter: str | None = None
    options: str = ""

    @property
    def address(self) -> Address:
        """The path, the role and the parameter."""
        return Address(self.path, self.role, self.parameter)


@runtime_checkable
class _CodesParameters(Protocol):
    def quantized_parameters(self) -> Iterator[tuple[Tensor, Site, int | None]]: ...


def parameter_sites(model: nn.Module) -> Iterator[tuple[Tensor, Site, int | None]]:
    """Each parameter that a layer of `model` quantizes, with its site and the axis its codec gets.

    This is all that optimizers know of quantized layers.
    """
    for module in model.modules():
        if issubclass(type(module), _CodesParameters):
            yield from module.quantized_parameters()  # type: ignore[operator]
