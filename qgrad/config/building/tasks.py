"""Builds the `data` and `model` groups."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from qgrad import registry
from qgrad.config.resolve import build_choice
from qgrad.errors import SettingError, within
from qgrad.tasks import Data
from qgrad.tasks.models.hugging_face import tokenizer_of


def build_data(config: Mapping[str, Any]) -> Data:
    """The three splits."""
    with within("data"):
        constructor = registry.lookup("data", registry.kind_and_settings("data", config["data"])[0])
    is_text = "tokenizer" in inspect.signature(constructor).parameters
    data = build_choice(config, "data", tokenizer=_tokenizer(config["model"]) if is_text else None)
    if not isinstance(data, Data):
        raise SettingError(f"data: The constructor must return a qgrad.tasks.Data, not {type(data).__name__}.")
    return data


def _tokenizer(model: Any) -> Any:
    """That of `hf`, or the one that another model names in a setting `tokenizer`."""
    with within("model"):
        kind, settings = registry.kind_and_settings("model", model)
        known = inspect.signature(registry.lookup("model", kind)).parameters
        settings = {name: parameter.default for name, parameter in known.items()} | settings
        if kind == "hf":
            return tokenizer_of(settings["name"], settings["revision"], settings["tokenizer"])
        return tokenizer_of(settings["tokenizer"]) if isinstance(settings.get("tokenizer"), str) else None


def build_model(config: Mapping[str, Any], data: Data) -> nn.Module:
    """The float model, shaped for `data`."""
    model = build_choice(
        config, "model", input_shape=data.input_shape, num_classes=data.num_classes, vocabulary=data.vocabulary
    )
    if not isinstance(model, nn.Module):
        raise SettingError(f"model: The constructor must return a torch.nn.Module, not {type(model).__name__}.")
    return model
