"""The import paths that pickles of earlier releases name, and where those things are now."""

import importlib
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# By package, each old module's new place. "a>b" is a new name too.
_MODULES = {
    "": {"common": "subclassing"},
    "codecs": {
        "codecs.formats": "codebook element fixed_point integer minifloat s2fp8 sign smaq",
        "codecs.wrappers": "function ranged square",
    },
    "nn": {
        "nn.quantizers": "quantizer observers",
        "nn.products": "accumulation lowering matmuls operands recipes",
        "nn.layers": "attached>base layers>stock attention modules",
        "nn.rules": "policy",
        "nn.conversion": "convert coverage rewrite>replace",
        "nn.saved": "saved>compress",
    },
    "optim": {
        "optim": "accumulators>master_weights packing>packed_state plan>settings",
        "optim.state": "buffers held>packed_tensor inventory",
    },
    "tasks": {
        "tasks.models": "models>classifiers gpt hugging_face resnet vision",
        "tasks.datasets": "arrays cifar image_folder images labelled_text language pixels sentences text_sets",
    },
}
_NAMES = {
    "nn.accumulation.Accumulator": "nn.products.accumulation.NarrowAccumulator",
    "nn.operands.History": "nn.quantizers.ranges.History",
    "nn.observers.LearnedScale": "nn.quantizers.learned_scale.LearnedScale",
    "optim.accumulators.Accumulator": "optim.master_weights.MasterWeights",
    "optim.held.Held": "optim.state.packed_tensor.PackedTensor",
    "optim.plan.Member": "optim.settings.ParameterSettings",
    "optim.plan.Coding": "codecs.coding.Coding",
}


def forwarding(old: str) -> Callable[[str], Any]:
    """A module's `__getattr__` that finds what the module `old` had. It imports nothing until then."""

    def find(name: str) -> Any:
        # Tools that walk all modules ask for the first, and `from package import module` for the second.
        if name.startswith("__") or _is_submodule(old, name):
            raise AttributeError(name)
        module, _, name = _NAMES.get(f"{old}.{name}", f"{_NEW_PLACES[old]}.{name}").rpartition(".")
        return getattr(importlib.import_module(f"qgrad.{module}"), name)

    return find


def _is_submodule(old: str, name: str) -> bool:
    path = vars(sys.modules[f"qgrad.{old}"]).get("__path__", [])
    return any(module.name == name for module in pkgutil.iter_modules(path))


def _new_places() -> dict[str, str]:
    entries = [
        (package, place, *entry.partition(">"))
        for package, places in _MODULES.items()
        for place, names in places.items()
        for entry in names.split()
    ]
    return {f"{package}.{old}".lstrip("."): f"{place}.{new or old}" for package, place, old, _, new in entries}


_NEW_PLACES = _new_places()
for _old, _new in _NEW_PLACES.items():
    if not _new.startswith(f"{_old}."):  # otherwise it is a package now, which forwards by itself
        sys.modules[f"qgrad.{_old}"] = _module = ModuleType(f"qgrad.{_old}")
        vars(_module)["__getattr__"] = forwarding(_old)
