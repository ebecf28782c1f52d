"""Numbers the calls of a shared layer within one pass, also when a checkpoint runs a part of the pass again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.compiler import is_compiling

from qgrad.metrics import occasions
from qgrad.nn.calls.numbering import CallNumbers, Counts


def _is_recomputing() -> bool:
    return not is_compiling() and occasions.backward_pass() is not None


class CallCounter:
    """Follows the calls of one layer. A pass begins when the outermost module around the layer is called."""

    def __init__(self, path: str) -> None:
        self.path, self.depth = path, 0
        self.counts: Counts = {}
        self.taken: list[int] = []
        """The numbers of the layer's calls in the last pass."""
        self.starts: dict[str, int | None] = {}
        """By the path of a module around the layer, the length of `taken` when that was entered. None if repeatedly."""
        self.starts_in_the_model: dict[str, int | None] = {}
        """The `starts` of the last pass of the whole model."""
        self.is_lost = False
        """Whether the pass is of a part of the model that has calls before it. Only a call's place can then tell it."""
        self.replayed: int | None = None
        """The position in `taken` that a recomputation has come to."""

    def __setstate__(self, state: dict[str, str]) -> None:
        CallCounter.__init__(self, state["path"])  # a copy is in no pass

    def enter(self, path: str) -> None:
        """The module at `path`, around the layer, is being called."""
        if not path:
            self.depth = 0  # an interrupt may have skipped `leave`
        if _is_recomputing():
            if not self.depth:
                self.replayed = self.starts.get(path)
        elif self.depth:
            self.starts[path] = None if path in self.starts else len(self.taken)
        else:
            # Counting afresh gives a part of the model the numbers that it has in the whole only if it comes first.
            self.is_lost = bool(path) and self.starts_in_the_model.get(path, 0) != 0
            self.counts, self.taken, self.starts = {}, [], {path: 0}
            if not path:
                self.starts_in_the_model = self.starts
        self.depth += 1

    def leave(self) -> None:
        """The call of a module around the layer has ended."""
        self.depth = max(self.depth - 1, 0)

    def take(self, numbers: CallNumbers, training: bool) -> int | None:
        """The number of the call that begins; None if it cannot be told, as in some parts of a pass."""
        if _is_recomputing():
            if self.depth and self.replayed is not None and self.replayed < len(self.taken):
                self.replayed += 1
                return self.taken[self.replayed - 1]
            return None if len(self.taken) > 1 else sum(self.taken)
        if not self.depth:
            return None if self.path and len(numbers.by_place.get("call", ())) > 1 else 0
        if self.is_lost and any(not key.endswith(" x1") for key in numbers.by_place.get("call", ())):
            return None
        self.taken.append(numbers.take("call", self.counts, training))
        return self.taken[-1]


@dataclass(eq=False)
class CountingHooks:
    """What tells layers with `per_call` of the calls of one module around them."""

    path: str
    counters: list[CallCounter] = field(default_factory=list)

    def run(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call the module's `forward`."""
        self.before()
        try:
            return forward(*args, **kwargs)
        finally:
            self.after()

    def before(self, *_: object) -> None:
        """The call begins. This is the pre-hook of a module that cannot take a quantized class."""
        for counter in self.counters:
            counter.enter(self.path)

    def after(self, *_: object) -> None:
        """The call has ended."""
        for counter in self.counters:
            counter.leave()
