"""Sites that only running a model can tell of, such as those of its second sum."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from qgrad.common.torch_private import never_compiled
from qgrad.errors import SettingError
from qgrad.nn.quantizers.quantizer import Quantizer, quantizers_of

_JOINT = "__"  # a module's name can have no dot


class SiteFamily(nn.Module):
    """Makes each of its children from a template, when a pass or a saved state first calls for it.

    A template that is switched off makes none: only the sites that were placed code anything.
    """

    _is_off = False

    def __init__(self, path: str, templates: Mapping[str, Any]) -> None:
        super().__init__()
        self.path, self.templates = path, dict(templates)

    def template_of(self, role: str) -> Any:
        """What the site with this role is a copy of, if there is such a site."""
        raise NotImplementedError

    def site(self, role: str, template: Any, device: torch.device | None) -> Any:
        """The child with this role. A compiled pass can add none, but a template without state does as well."""
        child = self._modules.get(role.replace(".", _JOINT))
        if child is not None:
            return child
        if template._is_off or (is_compiling() and not template.has_state):
            return template
        return self._grow(role, template, device, is_loading=False)

    def place(self, site: Quantizer) -> None:
        """Take a site that is known ahead of any pass."""
        self.add_module(site.role.replace(".", _JOINT), site)

    @never_compiled
    def _grow(self, role: str, template: Any, device: torch.device | None, is_loading: bool) -> Any:
        with torch.inference_mode(False):
            child = template.copy_for(self.path, role).train(self.training).to(device)
        for quantizer in quantizers_of(child):
            check_range_per_site(quantizer)
        if self.training and not is_loading and list(child.parameters()):
            warnings.warn(
                f"The sites of '{self.path}' have only now come to be, so no optimizer holds their parameters. Run one "
                "batch in eval mode before you make the optimizer.",
                stacklevel=1,
            )
        self.add_module(role.replace(".", _JOINT), child)
        return child

    def are_alike(self) -> bool:
        """Whether it makes no difference to the results which of its sites codes a tensor."""
        child: Any
        for name, child in self.named_children():
            template = self.template_of(name.replace(_JOINT, "."))
            pairs = zip(quantizers_of(child), quantizers_of(template), strict=True)
            if (
                child.has_state
                or template._is_off
                or any((a.forward_codec, a.backward_codec) != (b.forward_codec, b.backward_codec) for a, b in pairs)
            ):
                return False
        return True

    def _load_site(
        self, state_dict: dict[str, Any], prefix: str, device: torch.device | None, missing: list[str]
    ) -> None:
        saved = [key.removeprefix(prefix).partition(".")[0] for key in state_dict if key.startswith(prefix)]
        for role in (name.replace(_JOINT, ".") for name in dict.fromkeys(saved) if name not in self._modules):
            if (template := self.template_of(role)) is not None and not template._is_off:
                self._grow(role, template, device, is_loading=True)
        child: Any
        for name, child in self.named_children():
            child._load_site(state_dict, f"{prefix}{name}.", device, missing)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}=({template.extra_repr()})" for name, template in self.templates.items())


class PerCall(SiteFamily):
    """One site for each call of a layer in a pass: call0.output, call1.output, and so on."""

    def __init__(self, path: str, role: str, template: Quantizer) -> None:
        super().__init__(path, {role: template})
        self.role = role
        self.of_call(0, None)

    def template_of(self, role: str) -> Any:
        return self.templates.get(role.rpartition(".")[2])

    def of_call(self, number: int, device: torch.device | None) -> Quantizer:
        """The site of that call."""
        number = 0 if self._is_off else number  # a site made now would be switched on
        return self.site(f"call{number}.{self.role}", self.templates[self.role], device)

    def _grow(self, role: str, template: Any, device: torch.device | None, is_loading: bool) -> Any:
        return super()._grow(role, template, device, is_loading or not self._modules)  # the first comes with the layer


def check_range_per_site(quantizer: Quantizer) -> None:
    """An activation's blocks and channels are not known ahead, so a learned scale for each has no shape."""
    source, codec = quantizer.observer, quantizer.forward_codec
    if source is not None and source.is_learned and codec is not None and codec.grouping and not quantizer.is_parameter:
        raise SettingError(
            f"The layer '{quantizer.path}': a learned scale per {codec.grouping} is for parameters only. "
            "Use one per tensor."
        )


def families_of(model: nn.Module) -> list[SiteFamily]:
    """All in `model`. If there are any, a pass may add sites."""
    return [module for module in model.modules() if isinstance(module, SiteFamily)]
