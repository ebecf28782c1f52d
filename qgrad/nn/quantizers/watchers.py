"""Modes that watch the functions which a model calls. What a quantizer calls is none of their business."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qgrad.codecs.base import Codec
from qgrad.common.torch_private import function_modes

Result = TypeVar("Result")


class CallWatcher(TorchFunctionMode):
    """Lets calls pass while `depth` is not zero."""

    follows_rerouted = False
    """Whether it also sees what a rule calls in the place of a call of the model's."""

    def __init__(self) -> None:
        super().__init__()
        self.depth = 0

    def saw_coding(self, x: Tensor, coded: Tensor, codec: Codec) -> None:
        """A quantizer with a forward codec has turned `x` into `coded`."""

    def saw_matmuls(self, matmuls: nn.Module, x: Tensor, weight: Tensor, result: Tensor, summed: int) -> None:
        """A layer's `matmuls` have made a product, each value of which is a sum of so many terms."""


def watchers() -> list[CallWatcher]:
    """Those that are active in this thread."""
    return [mode for mode in function_modes() if isinstance(mode, CallWatcher)]


def unwatched(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Call `function` while all watchers look away."""
    return _hidden_from(watchers(), function, args, kwargs)


def rerouted(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Call `function` in the place of a call of the model's, which no rule may meet a second time."""
    return _hidden_from([watcher for watcher in watchers() if not watcher.follows_rerouted], function, args, kwargs)


def _hidden_from(active: list[CallWatcher], function: Callable[..., Result], args: Any, kwargs: Any) -> Result:
    for watcher in active:
        watcher.depth += 1
    try:
        return function(*args, **kwargs)
    finally:
        for watcher in active:
            watcher.depth -= 1
