"""Modes that watch the functions which a model calls. What a quantizer calls is none of their business."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

from qgrad.common.torch_private import function_modes

Result = TypeVar("Result")


class CallWatcher(TorchFunctionMode):
    """Lets calls pass while `depth` is not zero."""

    def __init__(self) -> None:
        super().__init__()
        self.depth = 0

    def saw_coding(self, x: Tensor, coded: Tensor) -> None:
        """A quantizer with a forward codec has turned `x` into `coded`."""


def watchers() -> list[CallWatcher]:
    """Those that are active in this thread."""
    return [mode for mode in function_modes() if isinstance(mode, CallWatcher)]


def unwatched(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Call `function` while all watchers look away."""
    active = watchers()
    for watcher in active:
        watcher.depth += 1
    try:
        return function(*args, **kwargs)
    finally:
        for watcher in active:
            watcher.depth -= 1
