"""Notices layers that join a model after it was quantized, as when its vocabulary is resized."""

import warnings

from torch import nn
from torch.compiler import is_compiling

from qgrad.nn.layers.base import QuantizedLayer
from qgrad.nn.rules.selection import Layer, layers_of

_registrations = 0


def _count(*_: object) -> None:
    global _registrations
    _registrations += 1


# A model is not told when one of its parts gets a child. With this count it need not look in every pass.
nn.modules.module.register_module_module_registration_hook(_count)


def _float_layers(model: nn.Module) -> list[Layer]:
    return [each for each in layers_of(model) if each.owns_parameters and not isinstance(each.module, QuantizedLayer)]


class LateLayers:
    """Knows the layers that the policy has left in float."""

    def __init__(self, model: nn.Module) -> None:
        self._known = [layer.module for layer in _float_layers(model)]
        self._looked_at: int | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_looked_at": None}

    def check(self, model: nn.Module, _: object) -> None:
        """A forward pre-hook, which warns once of each other one."""
        if is_compiling() or self._looked_at == _registrations:
            return
        self._looked_at, known, found = _registrations, set(self._known), _float_layers(model)
        if vars(model).get("_is_replica"):  # DataParallel's copies of the layers are all new
            return
        self._known = [layer.module for layer in found]
        if late := [layer.paths[0] for layer in found if layer.module not in known]:
            warnings.warn(
                f"These layers were added after the model was quantized, and stay in float: {', '.join(late[:5])}"
                f"{', and more' * (len(late) > 5)}. Call set_policy to cover them.",
                stacklevel=1,
            )
