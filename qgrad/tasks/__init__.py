"""Models, data sets and optimizers. Importing this registers them."""

from qgrad.tasks import optimizers, schedulers  # noqa: F401
from qgrad.tasks.corpora import instructions  # noqa: F401
from qgrad.tasks.data import Data
from qgrad.tasks.datasets import arrays, cifar, image_folder, images, labelled_text, language, text_sets  # noqa: F401
from qgrad.tasks.models import causal_lm, classifiers, gpt, hugging_face, resnet, vision  # noqa: F401
from qgrad.tasks.objectives import Classification, Objective, Regression
from qgrad.tasks.optimizers import muon
from qgrad.tasks.preprocessing import Preprocessing

__all__ = ["Classification", "Data", "Objective", "Preprocessing", "Regression", "muon"]
