"""Numbers the calls of a shared layer within one pass, also when a checkpoint runs a part of the pass again."""

import warnings
from dataclasses import dataclass, field

from torch.compiler import is_compiling

from qgrad.metrics import meter


def _is_recomputing() -> bool:
    return not is_compiling() and meter.backward_pass() is not None


@dataclass(eq=False)
class CallCounter:
    """Of one layer. A pass begins when the outermost module around it is called.

    Attributes:
        starts: By the path of each module around the layer, the layer's next number when that was entered in the last
            pass; None if it was entered more than once.
    """

    path: str
    upcoming: int | None = 0
    depth: int = 0
    calls: int = 0
    starts: dict[str, int | None] = field(default_factory=dict)

    def enter(self, path: str) -> None:
        """The module at `path`, around the layer, is being called."""
        if not path:
            self.depth = 0  # an interrupt may have skipped `leave`
        if _is_recomputing():
            self.upcoming = self.upcoming if self.depth else self.starts.get(path)
        elif self.depth:
            self.starts[path] = None if path in self.starts else self.upcoming
        else:
            if path and not is_compiling():
                warnings.warn(
                    f"'{path}' has per_call inside, but runs outside a call of its model, so the count starts afresh "
                    "each time. Write model(x), not model.forward(x).",
                    stacklevel=1,
                )
            self.upcoming, self.calls, self.starts = 0, 0, {path: 0}
        self.depth += 1

    def leave(self) -> None:
        """That call has ended."""
        self.depth = max(self.depth - 1, 0)

    def take(self) -> int | None:
        """The number of the call that begins; None if a checkpoint is recomputing one that cannot be told."""
        if _is_recomputing():
            if not self.depth or self.upcoming is None:
                return 0 if self.calls <= 1 else None
        elif not self.depth:
            if self.path:
                warnings.warn(
                    f"'{self.path}' has per_call, but runs outside a call of its model, so each call counts as its "
                    "first. Write model(x), not model.forward(x).",
                    stacklevel=1,
                )
            return 0
        else:
            self.calls += 1
        assert self.upcoming is not None
        self.upcoming += 1
        return self.upcoming - 1


@dataclass(eq=False)
class CountingHooks:
    """The forward hooks of one module around layers with `per_call`."""

    path: str
    counters: list[CallCounter] = field(default_factory=list)

    def before(self, *_: object) -> None:
        """The pre-hook."""
        for counter in self.counters:
            counter.enter(self.path)

    def after(self, *_: object) -> None:
        """The hook."""
        for counter in self.counters:
            counter.leave()
