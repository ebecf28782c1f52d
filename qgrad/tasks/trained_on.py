"""What a trained model expects of any data that it is given."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from qgrad.errors import SettingError, choices
from qgrad.tasks.data import Data
from qgrad.tasks.objectives import Regression
from qgrad.tasks.preprocessing import Preprocessing

Kind = TypeVar("Kind", bound=Preprocessing)

REFIT = "To fit the preprocessing to this data instead, set method.refit_preprocessing=true."


@dataclass(frozen=True)
class TrainedOn:
    """All of a `Data` but its examples.

    Attributes:
        target: The mean and the deviation that targets were standardized with, if they are numbers.
    """

    input_shape: tuple[int, ...]
    num_classes: int
    classes: tuple[str, ...] | None
    vocabulary: int | None
    target: tuple[float, float] | None
    preprocessing: Preprocessing | None

    @classmethod
    def of(cls, data: Data) -> "TrainedOn":
        """What a model that is trained on `data` will expect."""
        objective, classes = data.objective, None if data.classes is None else tuple(map(str, data.classes))
        target = (float(objective.mean), float(objective.std)) if isinstance(objective, Regression) else None
        vocabulary = None if data.vocabulary is None else int(data.vocabulary)
        return cls(data.input_shape, int(data.num_classes), classes, vocabulary, target, data.preprocessing)

    def check_task(self, has_classes: bool) -> None:
        """Raise if the model predicts numbers and the data has classes, or the reverse."""
        if (has_classes and self.target is not None) or (not has_classes and self.classes is not None):
            task = "regression" if has_classes else "classification"
            raise SettingError(f"The model was trained for {task}. Set data.task={task}.")

    def check(self, data: Data) -> None:
        """Raise unless the targets of `data` mean what the model's outputs do. Any data set gets this check."""
        own = TrainedOn.of(data)
        if self.classes is not None and own.classes is not None and own.classes != self.classes:
            if new := [name for name in own.classes if name not in self.classes]:
                raise SettingError(f"'{new[0]}' {new_class(new, self.classes)}")
            raise SettingError(
                f"Its classes are numbered {', '.join(own.classes[:30])}, but the model's "
                f"{', '.join(self.classes[:30])}. {REFIT}"
            )
        if self.target is not None and own.target is not None and own.target != self.target:
            raise SettingError(
                f"Its targets are standardized by the mean and deviation {own.target}, but the model's by "
                f"{self.target}. {REFIT}"
            )
        if self.preprocessing is not None and type(own.preprocessing) is not type(self.preprocessing):
            warnings.warn(
                f"The model was trained on {self.preprocessing.kind}, whose preprocessing this data set cannot take. "
                "It uses its own.",
                stacklevel=1,
            )


def kept(trained_on: TrainedOn | None, kind: type[Kind]) -> Kind | None:
    """The model's preprocessing, if there is a trained model and it is of this kind."""
    return trained_on.preprocessing if trained_on and isinstance(trained_on.preprocessing, kind) else None


def new_class(new: Sequence[str], classes: Sequence[str]) -> str:
    """What is to be said of the first of the `new` classes, as a predicate."""
    others = f"So are {', '.join(map(repr, new[1:10]))}. " * (len(new) > 1)
    return f"is a class that the model was not trained on. {others}{choices(new[0], classes)}"


def check_normalize(normalize: bool, was_normalized: bool) -> None:
    """Raise if the setting asks for something else than the model was trained with."""
    if normalize != was_normalized:
        raise SettingError(
            f"The model was trained with data.normalize={str(was_normalized).lower()}. Set that. {REFIT}"
        )
