"""`gptq`: rounds a model's layers in the order in which they run, each on the inputs that the rounded ones give it."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from qgrad.codecs.building import CodecLike
from qgrad.common.copies import Model
from qgrad.errors import SettingError, check_number, listed
from qgrad.metrics import meter
from qgrad.nn.conversion.calibration import check_batches, runner_of
from qgrad.nn.conversion.convert import quantize_model, recover
from qgrad.nn.conversion.record import catch_up
from qgrad.nn.gptq.passes import Call, Passes, StopPass, before_each
from qgrad.nn.gptq.solver import USUAL_DAMPING
from qgrad.nn.gptq.targets import Target, checked_targets
from qgrad.nn.layers.cached_weights import cached_weights
from qgrad.nn.modes import in_eval_mode
from qgrad.nn.rules.policy import Policy, Rule


def gptq(
    model: Model,
    batches: Iterable[Any],
    policy: Policy | Rule | CodecLike | None = None,
    *,
    damping: float = USUAL_DAMPING,
    forward: Callable[[Any], object] | None = None,
) -> Model:
    """Round the weights of a quantized model's linear and convolutional layers by GPTQ, in place.

    It takes integers, fixed point, minifloats, codebooks, `sign` and `ternary`, under the scales that the codec gives
    the original weights. It refuses stochastic rounding, SmaQ, S2FP8, a codec of your own, a learned scale, a recipe
    and packed weights. Parametrized weights, tied ones and those of other layers keep plain rounding.

    Layers go in the order in which they run. Each sees what the rounded ones before it and its own `input` codec give
    it, and the inputs with the most energy are rounded first. Where the members of a `ModuleList` or `Sequential` each
    take the last one's result, one block runs at a time, and its inputs are kept for all batches. Otherwise the model
    runs up to each layer.

    The parameters stay float master weights: they are moved so that they round to GPTQ's values. They lie anywhere
    between two thresholds, so fine-tuning can flip codes from its first step. Their own statistics would give other
    scales, so each site keeps its scales fixed. Those go along in a `state_dict`, in packed weights and in exports, and
    load only into the same codec. An optimizer cannot store such a weight quantized. `bake` gives a plain model with
    the rounded values.

    Args:
        batches: The calibration data, as for `calibrate`.
        policy: Quantize a float model with this policy or rule first. A codec goes to the matrices of the model's
            blocks. Leave it out if the model is quantized already.
        damping: The share of the Hessian's mean diagonal that is added to that diagonal. If a Hessian is singular, as
            when a layer has seen fewer examples than it has inputs, it is raised tenfold until it serves, with a
            warning.
        forward: Runs one batch through the model, as for `calibrate`.
    """
    check_number("damping", damping, 0)
    check_batches(batches)
    if not (batches := list(batches)):
        raise SettingError("gptq needs at least one batch.")
    if policy is not None:
        if not isinstance(policy, Policy | Rule):
            policy = Rule(part="block_matrices", weight=policy)
        quantize_model(model, policy)
    try:
        targets, left = checked_targets(catch_up(model))
        with _calibrating(model):
            passes = Passes(model, [target.layer for target in targets], batches, forward or runner_of(model))
    except BaseException:
        if policy is not None:
            recover(model)
        raise
    damped: dict[str, float] = {}
    with _calibrating(model):
        for block, stage, may_stop in _stages(targets, passes):
            _collect(passes, block, stage, may_stop)
            for target in stage:
                if not target.rows:
                    left.setdefault("never called on these batches", []).append(target.path)
                elif (taken := target.round(damping)) > damping:
                    damped[target.path] = taken
    if damped:
        warnings.warn(
            f"The Hessians of {listed(list(damped))} are singular, so they were damped by up to "
            f"{max(damped.values()):g} in place of {damping:g}. More calibration data helps: a layer needs more "
            "examples than it has inputs.",
            stacklevel=2,
        )
    if left:
        reasons = "; ".join(f"{listed(paths)} ({reason})" for reason, paths in left.items())
        warnings.warn(f"GPTQ leaves these weights to plain rounding: {reasons}.", stacklevel=2)
    return model


@contextmanager
def _calibrating(model: nn.Module) -> Iterator[None]:
    """Run `model` in eval mode, unseen by the Meter, and without Hugging Face's cache of keys and values."""
    found = (vars(module).get("config") for module in model.modules())
    configs: dict[int, Any] = {id(config): config for config in found if getattr(config, "use_cache", None) is True}
    try:
        for config in configs.values():
            config.use_cache = False
        with torch.no_grad(), meter.paused(), in_eval_mode(model), cached_weights(model):
            yield
    finally:
        for config in configs.values():
            config.use_cache = True


def _stages(targets: list[Target], passes: Passes) -> Iterator[tuple[int | None, list[Target], bool]]:
    """Groups of layers that read one input, each as: its block if any, its targets, whether a pass may end there."""
    by_layer: dict[nn.Module, Target] = {target.layer: target for target in targets}
    block_of: dict[nn.Module, int | None] = {}
    for at, block in enumerate(passes.blocks):
        block_of |= {module: None if module in block_of else at for module in block.modules()}
    counts, first_calls = Counter(layer for layer, _ in passes.calls), dict(reversed(passes.calls))
    for (block, _), layers in itertools.groupby(counts, lambda layer: (block_of.get(layer), first_calls[layer])):
        stage = [by_layer[layer] for layer in layers]
        is_once = all(counts[target.layer] == 1 for target in stage)
        yield block if is_once else None, stage, is_once
    unseen = [target for target in targets if target.layer not in counts]  # such as an expert that other data picks
    if unseen:
        yield None, unseen, False


def _collect(passes: Passes, block: int | None, stage: list[Target], may_stop: bool) -> None:
    by_layer: dict[nn.Module, Target] = {target.layer: target for target in stage}
    waiting: set[nn.Module] = set()

    def see(layer: nn.Module, call: Call) -> None:
        by_layer[layer].see(call.input)
        waiting.discard(layer)
        if may_stop and not waiting:
            raise StopPass

    if block is not None:
        passes.advance_to(block)
    with before_each(by_layer, see):
        passes.run(block, lambda: waiting.update(by_layer))
