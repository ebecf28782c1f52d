"""What a run does with its model: train it quantized, or quantize it after training."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from qgrad.errors import check_number, check_whole, within
from qgrad.nn import Quantizer, calibrate
from qgrad.nn.conversion.post_training import integer_quantizers
from qgrad.registry import register
from qgrad.training.machine import ranks
from qgrad.training.records.model_files import load_model
from qgrad.training.session import Session


@dataclass(frozen=True, kw_only=True)
class Method:
    """A method's settings.

    Args:
        checkpoint: Start from this model.pt, run folder or plain `state_dict`.
    """

    checkpoint: str | None = None
    starts_from_float: ClassVar[bool] = False
    """Whether it takes a run folder's model_float.pt, where there is one, in place of the final model.pt."""

    def load(self, model: nn.Module) -> None:
        """Give the float model its starting weights."""
        if self.checkpoint is not None:
            with within("checkpoint"):
                file = load_model(model, Path(self.checkpoint).expanduser(), self.starts_from_float)
            remark = ", which are from before that run quantized them" if file.name == "model_float.pt" else ""
            ranks.say(f"Starting from the weights in {file}{remark}.")

    def quantizers(self) -> tuple[Quantizer | None, Quantizer | None] | None:
        """Those of parameters and of activations, if they are not to come from the `quantizer` group."""
        return None

    def epochs_quantized(self, trainer_epochs: int) -> int:
        """For how many epochs the quantized model trains."""
        return trainer_epochs

    def run(self, session: Session) -> None:
        """Do the work. The final scores and model.pt follow by themselves."""
        raise NotImplementedError


@dataclass(frozen=True)
class FunctionMethod(Method):
    """A user's function of the session."""

    function: Callable[[Session], object]

    def run(self, session: Session) -> None:
        self.function(session)


@register("method", "train")
@dataclass(frozen=True, kw_only=True)
class Train(Method):
    """Quantize, then train."""

    def run(self, session: Session) -> None:
        session.quantize()
        session.fit()


@register("method", "ptq")
@dataclass(frozen=True, kw_only=True)
class PostTraining(Method):
    """Train in float unless there is a checkpoint, then quantize, calibrate and freeze.

    Args:
        weight_bits: Parameters are symmetric integers per channel; 1 is `sign`, and 0 is float.
        activation_bits: Activations are affine integers per tensor; 0 is float.
        observer: A name, or a `kind` and its settings.
    """

    weight_bits: int = 8
    activation_bits: int = 8
    observer: Any = "histogram"
    calibration_batches: int = 32
    starts_from_float: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_whole("calibration_batches", self.calibration_batches, 1)
        self.quantizers()

    def quantizers(self) -> tuple[Quantizer | None, Quantizer | None]:
        return integer_quantizers(self.weight_bits, self.activation_bits, self.observer)

    def epochs_quantized(self, trainer_epochs: int) -> int:
        return 0

    def run(self, session: Session) -> None:
        if self.checkpoint is None:
            session.fit()
        session.score("float/")
        session.save("model_float.pt")
        session.quantize()
        if self.activation_bits:
            calibrate(session.model, session.inputs(self.calibration_batches), self.observer)
        self.after_calibration(session)

    def after_calibration(self, session: Session) -> None:
        """What follows."""
        session.measure()


@register("method", "qat")
@dataclass(frozen=True, kw_only=True)
class QuantizationAware(PostTraining):
    """`ptq`, then fine-tuning for `epochs` at `lr`; by default at a tenth of `optimizer.lr`."""

    epochs: int = 2
    lr: float | None = None

    def __post_init__(self) -> None:
        check_whole("epochs", self.epochs, 1)
        check_number("lr", self.lr or 0)
        super().__post_init__()

    def epochs_quantized(self, trainer_epochs: int) -> int:
        return self.epochs

    def after_calibration(self, session: Session) -> None:
        session.score("ptq/")
        session.fit(self.epochs, session.lr / 10 if self.lr is None else self.lr)
