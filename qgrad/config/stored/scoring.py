"""The config that scores a stored run's model again."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qgrad.config.building.origin import BITS_KEYS
from qgrad.config.building.precision import after_schedule
from qgrad.errors import SettingError
from qgrad.training.learner import Exchange
from qgrad.training.records.model_files import ModelNote
from qgrad.training.records.stored_run import StoredRun, final_file
from qgrad.training.settings import TrainerSettings

# These would make an evaluation resume, average, compile or write files because the run did.
_NOT_INHERITED = (
    *("resume", "average_from", "average_every", "average_decay", "loss_scale"),
    *("compile", "save_packed", "export_integers", "keep"),
)
_FLOAT_POLICY = {"default": {"weight": "forward", "bias": "forward", "input": None, "output": "both"}, "rules": {}}


def scoring_config(path: Path) -> tuple[dict[str, Any], ModelNote]:
    """A config of `method=eval` for the run at `path`, or for one model file in it; and the note of that model.

    Its policy is the one that was in force at the end, and all that only training uses is off.
    """
    run = StoredRun.at(path)
    config = {key: value for key, value in run.located_config().items() if key != "codecs"}
    defaults = dataclasses.asdict(TrainerSettings())
    config["trainer"] = config["trainer"] | {key: defaults[key] for key in _NOT_INHERITED}
    config |= {"saved": None, "exchange": dataclasses.asdict(Exchange()), "objectives": [], "vars": {}}
    config |= {"updates": {}, "buffers": {}}
    if path.is_dir() and run.is_an_evaluation:
        return config, ModelNote()
    if (file := final_file(path) if path.is_dir() else path) is None:
        raise SettingError(run.why_no_model())

    note, method = run.note_of(file.name), config["method"]
    quantizer, policy = after_schedule(config, note.schedule_epoch)
    policy["loss"] = None
    has_bits = note.is_quantized and method.get("kind") in ("ptq", "qat", "eval")
    bits = {key: method[key] for key in (*BITS_KEYS, "calibration_batches") if has_bits and key in method}
    uses = set(_leaves(policy))
    is_unused = any(key == "matmuls" and value for key, value in uses) and not any(
        value in ("both", "forward", "backward") for _, value in uses
    )
    if is_unused or not note.is_quantized:  # beside a recipe, only the optimizer can have used them
        quantizer |= {"forward": None, "backward": None, "estimator": None}
        quantizer.pop("observer", None)
    if not note.is_quantized:
        policy |= _FLOAT_POLICY | {"replace": {}, "fold_bn": False}
    method = {"kind": "eval", "checkpoint": str(path.absolute()), **bits}
    return config | {"quantizer": quantizer, "policy": policy, "method": method}, note


def _leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each plain value with its key. All within a recipe count as under `matmuls`."""
    if isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(child, key if key == "matmuls" else name)
    else:
        yield key, node
