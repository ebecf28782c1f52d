"""`qgrad export DIR`: a finished run's model as a file for another program."""

import argparse
import copy
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from qgrad import registry
from qgrad.config.building.job import build_method
from qgrad.config.building.origin import as_scored
from qgrad.config.building.slots import Slots
from qgrad.config.building.tasks import build_data
from qgrad.config.building.updates import OptimizerMaker
from qgrad.config.stored.loading import LoadedRun, load_run
from qgrad.errors import SettingError, check_whole
from qgrad.export.chip.npz import write_npz
from qgrad.export.chip.qonnx import write_qonnx
from qgrad.export.chip.training_step import TrainingStep
from qgrad.export.hugging_face import export_hf
from qgrad.export.onnx_files.standard import write_standard
from qgrad.export.report import Exported
from qgrad.tasks import Data
from qgrad.tasks.batches import Batch, first_batch
from qgrad.tasks.corpora.conversations import ModelText
from qgrad.tasks.data import size_of
from qgrad.tasks.objectives import counted_targets
from qgrad.tasks.preprocessing import Tokens
from qgrad.training.learner import Learner, Phase, Weights
from qgrad.training.machine.randomness import aside
from qgrad.training.records.preprocessing_files import describe_preprocessing
from qgrad.training.records.stored_run import StoredRun
from qgrad.training.settings import TrainerSettings

_SUFFIXES = {"npz": ".npz", "onnx": ".onnx", "qonnx": ".onnx", "hf": ""}
_CHECKED, _CHECKED_TEXTS = 256, 2


def export_command(arguments: Sequence[str]) -> None:
    """Run it with the arguments after `export`."""
    parser = argparse.ArgumentParser("qgrad export", description="Write a finished run's model for another program.")
    parser.add_argument("folder", metavar="DIR", type=Path, help="a run's folder, or a model file in one")
    parser.add_argument("--format", required=True, choices=list(_SUFFIXES), dest="target")
    parser.add_argument("--output", "-o", required=True, metavar="PATH", type=Path, help="the file; for hf, the folder")
    parser.add_argument("--vectors", type=int, metavar="N", help="npz: add each layer's integers for N test examples")
    parser.add_argument("--step", action="store_true", help="npz: add one training step on those examples")
    options = parser.parse_args(arguments)
    if options.target != "npz" and (options.vectors is not None or options.step):
        raise SettingError(f"--vectors and --step are for --format npz, not {options.target}.")
    if options.vectors is not None:
        check_whole("--vectors", options.vectors, 1)
    path = options.output.expanduser()
    if path.is_dir() and options.target != "hf":
        raise SettingError(f"{path} is a folder. Name a file, such as {path / f'model{_SUFFIXES[options.target]}'}.")
    if not path.absolute().parent.is_dir():
        raise SettingError(f"There is no folder {path.parent} to write {path.name} into.")
    run = load_run(options.folder.expanduser())
    if path.is_file() and path.resolve().parent == run.folder.resolve() and path.suffix != _SUFFIXES[options.target]:
        raise SettingError(f"{path} is one of the run's own files. Choose another name.")
    with aside(torch.device("cpu"), run.config["seed"]):
        print(_export(run, options.target, path, options.vectors, options.step))


def _export(run: LoadedRun, target: str, path: Path, vectors: int | None, has_step: bool) -> Exported:
    trained_on, notes = run._trained_on, []
    if target == "hf":
        steps = trained_on.preprocessing
        return export_hf(run.model, path, tokenizer=steps.tokenizer if isinstance(steps, Tokens | ModelText) else None)
    config = StoredRun(run.folder).located_config()
    vectors = vectors or (config["trainer"]["batch_size"] if has_step else None)
    try:
        data = build_data(config, trained_on)
    except SettingError as error:
        if vectors or isinstance(trained_on.preprocessing, Tokens):
            raise SettingError(f"The export needs examples of the run's data. {error}") from None
        notes.append(f"The run's data cannot be read, so the file was checked on random inputs. {error}")
        shape, tokens = (
            (_CHECKED if trained_on.vocabulary is None else _CHECKED_TEXTS, *trained_on.input_shape),
            trained_on.vocabulary,
        )
        inputs: Any = torch.randn(shape) if tokens is None else torch.randint(tokens, shape)
    else:
        is_text = trained_on.vocabulary is not None or isinstance(trained_on.preprocessing, Tokens)
        inputs, targets = _examples(data, vectors or min(size_of(data.test), _CHECKED_TEXTS if is_text else _CHECKED))
    if autocast := config["trainer"]["autocast"]:
        notes.append(f"The run was scored under trainer.autocast={autocast}, which the file does without.")
    about = describe_preprocessing(trained_on)
    if target == "onnx":
        exported = write_standard(run.model, inputs, path, about)
    elif not isinstance(inputs, Tensor):
        raise SettingError(f"--format {target} is for models of one input tensor. Use --format onnx or hf.")
    elif target == "qonnx":
        exported = write_qonnx(run.model, inputs, path, about, batch_size=1)
    else:
        step = _training_step(run, config, data, targets) if has_step else None
        exported = write_npz(run.model, inputs, path, bool(vectors), step, about, targets if vectors else None)
    return dataclasses.replace(exported, notes=(*exported.notes, *notes))


def _examples(data: Data, count: int) -> Batch:
    """The first of the test split, and if those are too few, of the validation and the training split."""
    splits = data.test, data.val, data.train
    check_whole("--vectors", count, 1, sum(map(size_of, splits)))
    batches = []
    for split in splits:
        if count > 0:
            batches.append(first_batch(split, count))
            count -= size_of(split)
    inputs, targets = zip(*batches, strict=True)
    return (inputs[0], targets[0]) if len(batches) == 1 else (torch.cat(inputs), torch.cat(targets))


def _training_step(run: LoadedRun, config: Mapping[str, Any], data: Data, targets: Tensor) -> TrainingStep:
    """The trainer's own step, by a new optimizer at the rate that the quantized model began with."""
    method, settings = build_method(config), registry.construct(TrainerSettings, config["trainer"])
    if not method.epochs_quantized(settings.epochs):
        raise SettingError(
            f"--step needs a run that trained quantized, which method={config['method']['kind']} does not."
        )
    if config["saved"] is not None:
        raise SettingError("--step cannot follow a run with `saved`, whose codes and random bits it does not see.")
    last_change = StoredRun(run.folder).note_of("model.pt").schedule_epoch
    slots = Slots(
        as_scored(config, last_change)[0] | {"estimator": config["quantizer"]["estimator"]}, method.quantizers()
    )
    make_optimizer, loss = (
        OptimizerMaker(config, slots),
        slots.quantizer("policy.loss", config["policy"].get("loss"), "loss"),
    )
    loss = loss.copy_for("", "loss") if loss is not None and loss.is_active else None
    settings = dataclasses.replace(settings, compile=False, autocast=None)

    def prepare(dtype: torch.dtype) -> tuple[nn.Module, Optimizer]:
        model = copy.deepcopy(run.model).to(dtype)
        usual = config["optimizer"].get("lr")
        return model, make_optimizer(model, usual and method.lr_quantized(usual))

    def take(model: nn.Module, optimizer: Optimizer, x: Tensor) -> None:
        count = counted_targets(data.objective, targets)
        learner = Learner(Phase(model, optimizer, code_loss=loss), data.objective, settings, config["seed"])
        wide = targets.to(x.dtype) if targets.is_floating_point() else targets
        learner.step([(x, wide)], Weights([count], count, len(targets)), is_measured=False)

    about = {key: getattr(settings, key) for key in ("reduction", "loss_scale", "clip_norm")}
    return TrainingStep(prepare, take, about | {"updates": json.loads(json.dumps(config["updates"]))})
