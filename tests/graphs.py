"""Lets the CPU stand in for CUDA graphs: a recording notes what is launched, and a replay runs only that."""

import contextlib
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from qgrad.common import capture
from qgrad.kernels import dispatch
from qgrad.training.graphs.driver import Graphs


class Recorder(TorchDispatchMode):
    """Its `launches` have each op's very tensors, and its numbers as they were."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function._opname == "_local_scalar_dense":
            raise RuntimeError("operation not permitted when stream is capturing")
        result = function(*args, **(kwargs or {}))
        if function.namespace != "profiler" and not function.is_view and "empty" not in function._opname:
            # Aliases, since autograd may give a tensor other memory or strides later.
            args, kwargs, written = torch.utils._pytree.tree_map_only(
                torch.Tensor, _alias, (args, kwargs or {}, result)
            )
            self.launches.append(functools.partial(_run_again, function, args, kwargs, written))
        return result


def _alias(x):
    return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def _run_again(function, args, kwargs, written):
    for target, value in zip(tree_leaves(written), tree_leaves(function(*args, **kwargs)), strict=True):
        if isinstance(target, torch.Tensor) and target.data_ptr() != value.data_ptr():
            target.copy_(value)


class Device:
    """`recorded` and `replayed` count graphs and their replays."""

    def __init__(self):
        self.recorder, self.recorded, self.replayed = None, 0, 0

    @contextlib.contextmanager
    def capturing(self):
        """Yields the replay. Unlike a real capture, this runs the work too."""
        self.recorder, self.recorded = Recorder(), self.recorded + 1
        try:
            with self.recorder:
                yield functools.partial(self._replay, self.recorder.launches)
        finally:
            self.recorder = None

    def _replay(self, launches):
        self.replayed += 1
        with torch.no_grad():
            for launch in launches:
                launch()

    def record(self, work):
        with self.capturing() as replay:
            return replay, work()


def _on_the_host(function):
    def run(*arguments):
        with _disable_current_modes():
            return function(*arguments)

    return run


def pretend_graphs(patch, triton=None):
    """With the Triton back end, its kernels are what is recorded. Otherwise qgrad's operators are."""
    device = Device()
    patch.setattr(Graphs, "__init__", lambda *_: None)
    patch.setattr(Graphs, "exist_on", lambda _: True)
    patch.setattr(Graphs, "record", lambda _, work: device.record(work))
    patch.setattr(Graphs, "without_waiting", lambda _: contextlib.nullcontext())
    patch.setattr(capture, "is_capturing", lambda _: device.recorder is not None)
    patch.setattr(capture.KeyFeed, "slot", _on_the_host(capture.KeyFeed.slot))
    patch.setattr(dispatch, "can_read_for_free", lambda x: False)
    if triton is not None:
        run = _on_the_host(triton.runtime.run_kernel)

        def run_kernel(*launch):
            if device.recorder is not None:
                device.recorder.launches.append(functools.partial(run, *launch))
            run(*launch)

        patch.setattr(triton.runtime, "run_kernel", run_kernel)
        patch.setattr(dispatch, "count_dispatch_modes", lambda: 0)
    return device
