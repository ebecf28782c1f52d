"""Stand-ins for an accelerator."""

import traceback
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def pretend_accelerator(patch, kind="cuda", count=2):
    """Make `torch.accelerator` report `count` devices. The result's `current` is the index of the current one."""
    state = SimpleNamespace(current=0)

    def exchange(index):
        before, state.current = state.current, index
        return before

    patch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device(kind))
    patch.setattr(torch.accelerator, "device_count", lambda: count)
    patch.setattr(torch.accelerator, "current_device_index", lambda: state.current)
    patch.setattr(torch.accelerator, "set_device_index", exchange)
    patch.setattr(torch.accelerator, "empty_cache", lambda: None)
    patch.setattr(torch._C, "_accelerator_exchangeDevice", exchange)
    patch.setattr(torch._C, "_accelerator_maybeExchangeDevice", exchange)
    return state


class Waits(TorchDispatchMode):
    """Lets the meta device answer with zeros, and notes each place that would have waited for a real device."""

    def __init__(self):
        super().__init__()
        self.places = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, x = kwargs or {}, args[0] if args else None
        if not isinstance(x, torch.Tensor):
            return function(*args, **kwargs)
        target = kwargs.get("device") if function is aten._to_copy.default else None
        if x.is_meta and function is aten._local_scalar_dense.default:
            return self._note(torch.zeros((), dtype=x.dtype).item())
        if x.is_meta and target is not None and target.type == "cpu":
            return self._note(torch.zeros(x.shape, dtype=kwargs.get("dtype", x.dtype)))
        if x.is_cpu and target is not None and target.type == "meta" and not kwargs.get("non_blocking"):
            self._note(None)
        return function(*args, **kwargs)

    def _note(self, answer):
        frames = [frame for frame in traceback.extract_stack() if "/qgrad/" in frame.filename]
        self.places.append(frames[-1].name if frames else "elsewhere")
        return answer
