"""Which steps of an optimizer a CUDA graph can replay."""

from collections.abc import Sequence

from torch.optim import SGD, Optimizer

from qgrad.common import capture
from qgrad.common.torch_private import has_step_hooks
from qgrad.optim.settings import ParameterSettings
from qgrad.optim.stepper import Stepper


def _obstacle(stepper: Stepper, members: Sequence[ParameterSettings], has_feed: bool) -> str | None:
    """What the host does anew in each step, beside whatever the stock optimizer does."""
    if stepper.fuses:
        return "A fused step gets its step count and its learning rate from the host"
    if stepper.packs:
        return "A packed step gives its state new tensors"
    for member in members:
        if member.accumulator is not None or member.step_dtype() is not member.parameter.dtype:
            return f"The step of {member.name} goes by way of new tensors, in an accumulator or a wider dtype"
        if member.weights is not None and not member.weights.codec.idempotent:
            return f"Each step makes a new record of {member.name}, which is stored in {member.weights.codec}"
        codecs = member.weights and member.weights.codec, member.grads, *member.state_codecs()
        if not has_feed and any(codec and codec.may_draw_random_bits for codec in codecs):
            return f"The random bits of {member.name} follow from a step count on the host"
    return None


def check_capture(stepper: Stepper, members: Sequence[ParameterSettings]) -> None:
    """Raise if this step is going into a graph whose replays would be wrong."""
    if members and capture.is_capturing(members[0].parameter.device):  # noqa: SIM102
        if (problem := _obstacle(stepper, members, capture.feed is not None)) is not None:
            capture.refuse(problem, "Call optimizer.step() after each replay, or use trainer.cuda_graph=true")


def can_be_replayed(optimizer: Optimizer) -> bool:
    """Whether qgrad's own graph can hold its step, while the settings stay. Of torch's, only SGD counts no steps."""
    stepper: Stepper | None = getattr(optimizer, "_stepper", None)
    if (type(optimizer) if stepper is None else stepper.stock_class) is not SGD or has_step_hooks(optimizer):
        return False
    return stepper is None or _obstacle(stepper, list(stepper.planner.settings_of(optimizer)), True) is None
