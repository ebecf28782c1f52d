"""Makes `save_pretrained` of a quantized model write a folder from which `from_pretrained` gives what was scored.

It wraps the methods of `PreTrainedModel` and `PeftModel` themselves. A subclass would miss a model of which only a
part went to `quantize_model`, since no module knows its parents.
"""

import copy
import functools
import inspect
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from qgrad.common.files import replacing
from qgrad.errors import SettingError
from qgrad.export.adapter_files import state_for_adapter_file
from qgrad.export.baking import bake_silently, described
from qgrad.export.working_copy import copy_on_cpu, exporting
from qgrad.nn.conversion.record import conversions_in
from qgrad.nn.layers import registrations
from qgrad.nn.layers.base import quantized_layers
from qgrad.nn.layers.state import metadata_as_tensors

Save = Callable[..., Any]

_VARIANT = "scored"
_ONE_FILE = 2**62
_POINTER = "transformers_weights"
"""The key of config.json that names the file for `from_pretrained`. The Trainer does not read it."""


def install() -> None:
    """Have `save_pretrained` wrapped, once there are both those classes and a quantized layer."""
    registrations.keep_trying(functools.partial(_wrap, "transformers.modeling_utils", "PreTrainedModel", _save_model))
    registrations.keep_trying(functools.partial(_wrap, "peft.peft_model", "PeftModel", _save_adapters))


def _wrap(module: str, name: str, save: Callable[[Save, Any, dict[str, Any]], Any]) -> bool:
    """Have `save` stand in for a class's `save_pretrained` where a layer is quantized. False if it is not imported."""
    cls: Any = getattr(sys.modules.get(module), name, None)
    if cls is None:
        return False
    stock = cls.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (quantized_layers(self) or conversions_in(self)):
            return stock(self, *args, **kwargs)
        options = dict(inspect.signature(stock).bind(self, *args, **kwargs).arguments)
        del options["self"]
        more = options.pop("kwargs", {})
        return save(stock, self, options | more)

    cls.save_pretrained = save_pretrained
    return True


def _save_model(stock: Save, model: Any, options: dict[str, Any]) -> Any:
    if getattr(model, "_hf_peft_config_loaded", False):  # it writes only its adapters, as peft's files
        return _save_adapters(stock, model, options)
    state = options.get("state_dict")
    if "state_dict" in options and not (options.get("push_to_hub") or options.get("variant")):
        return _save_checkpoint(stock, model, options)
    return stock(_as_scored(model, state), **options | {"state_dict": None})


def _save_adapters(stock: Save, model: Any, options: dict[str, Any]) -> None:
    """Write peft's files. A checkpoint also gets the base's ranges and histories, which loading hands to its layers."""
    is_checkpoint, given = "state_dict" in options, options.get("state_dict")
    state = model.state_dict() if given is None else given
    stock(model, **options | {"state_dict": state_for_adapter_file(model, state, is_checkpoint)})
    if not is_checkpoint or not options.get("is_main_process", True):
        return
    ranges = {
        key: x.detach().to("cpu", copy=True)
        for key, x in {**state, **metadata_as_tensors(state)}.items()
        if ".quantizers." in key and not _is_loaded_by_peft(key, model)
    }
    folders = ["" if name == "default" else name for name in model.peft_config]
    if not hasattr(type(model), "get_base_model"):  # transformers' own add_adapter has adapted it
        prefix = "base_model.model." if options.get("save_peft_format", True) else ""
        folders, ranges = [""], {prefix + key: x for key, x in ranges.items()}
    for folder in folders if ranges else ():
        path = Path(options["save_directory"], folder, "adapter_model.safetensors")
        if path.is_file():
            with replacing(path) as draft:
                safetensors.torch.save_file(safetensors.torch.load_file(path) | ranges, draft, {"format": "pt"})


def _is_loaded_by_peft(key: str, model: Any) -> bool:
    """Whether it is an adapter's. Of `modules_to_save`, peft loads only keys that a new model has, and so no range."""
    return ".modules_to_save." not in key and any(f".{name}." in key for name in model.peft_config)


def _as_scored(model: Any, state: Mapping[str, Tensor] | None) -> Any:
    """A plain model that computes what `model` does, with `state` loaded if that is given. Raises if there is none."""
    copied = copy_on_cpu(model)
    if state is not None:
        copied.load_state_dict(state, strict=False)
    plain, losses = bake_silently(copied, is_a_copy=True)
    is_rebuilt = any(each.replace or each.fold_bn for each in conversions_in(model).values())
    if is_rebuilt and (paths := _modules_unlike_the_config(plain)):
        losses["replaced and folded modules, which config.json does not record"] = paths
    if losses:
        raise SettingError(
            f"A folder for from_pretrained cannot keep: {described(losses)}. To keep the model, use qgrad.save_packed "
            "or torch.save of its state_dict. For its weights alone, use qgrad.bake(model)."
        )
    return plain


def _modules_unlike_the_config(model: Any) -> list[str]:
    """The paths at which `from_pretrained` would build another kind of module than `model` has."""
    with exporting(), torch.device("meta"):
        built = dict(type(model)(copy.deepcopy(model.config)).named_modules())
    return [path for path, module in model.named_modules() if type(built.get(path)) is not type(module)]


def _save_checkpoint(stock: Save, model: Any, options: dict[str, Any]) -> None:
    """Write the `state_dict` where the Trainer resumes from, and beside it the weights that `from_pretrained` loads."""
    given = options.pop("state_dict")
    state = model.state_dict() if given is None else given
    # The Trainer loads this file by the model's own keys, and would pass over experts in their original layout.
    layout = {"save_original_format": False} if "save_original_format" in inspect.signature(stock).parameters else {}
    stock(model, **layout | options, state_dict={**state, **metadata_as_tensors(state)})
    folder = Path(options["save_directory"])
    if not (options.get("is_main_process", True) and _is_first_rank(model)) or not folder.is_dir():
        return
    scored = folder / f"model.{_VARIANT}.safetensors"
    try:
        plain = _as_scored(model, given)
    except SettingError as error:
        scored.unlink(missing_ok=True)
        # `from_pretrained` refuses a name that is no file's, and shows it.
        pointer = (
            f"(this is a checkpoint of a model that qgrad has quantized. {error} To load this checkpoint, pass "
            f"{_POINTER}='model.safetensors', quantize the model, and load that file with load_state_dict)"
        )
    else:
        stock(plain, **options | {"variant": _VARIANT, "max_shard_size": _ONE_FILE})
        pointer = scored.name
    config = json.loads((folder / "config.json").read_text(encoding="utf-8")) | {_POINTER: pointer}
    with replacing(folder / "config.json") as draft:
        draft.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _is_first_rank(model: Any) -> bool:
    """Whether transformers lets this rank write. Its early releases leave that to the caller."""
    return not hasattr(model, "should_save_on_this_rank") or bool(model.should_save_on_this_rank(True))
