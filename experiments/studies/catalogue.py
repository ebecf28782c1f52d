"""What each study's table and plot show."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from matplotlib.figure import Figure

from experiments.studies.plots import Runs, curves_and_scores, scores_by_bits

_ACCURACY = {"val/accuracy": "val accuracy", "test/accuracy": "test accuracy"}
_LOSSES = {"val/loss": "val loss", "test/loss": "test loss", "test/accuracy": "test accuracy"}
_LOST = {"numerics/lost_updates": "updates lost"}


@dataclass(frozen=True)
class Study:
    """The summary keys of the table with their headings, and how to draw the plot."""

    title: str
    columns: Mapping[str, str]
    plot: Callable[[Runs], Figure] = curves_and_scores


STUDIES = {
    "gupta2015": Study("16-bit fixed point, by rounding and fractional bits", _ACCURACY | _LOST),
    "smaq": Study("One code on every tensor", _ACCURACY | {"compression/ratio": "ratio"}),
    "low_precision_updates": Study(
        "Weights without a float master", _ACCURACY | {"average/test/accuracy": "test, averaged weights"} | _LOST
    ),
    "low_bit_adam": Study("AdamW's moments in 8 and 4 bits", _ACCURACY | {"compression/ratio": "ratio"}),
    "fp4_gpt": Study("Matmul recipes in a small GPT", _LOSSES),
    "fp4_gpt_long": Study("4-bit recipes in a small GPT, over four times the steps", _LOSSES),
    "accumulators": Study("Narrow accumulators", _ACCURACY | {"test/loss": "test loss"}),
    "ptq_vs_qat": Study(
        "Integer weights and activations",
        {"float/test/accuracy": "float", "ptq/test/accuracy": "PTQ", "test/accuracy": "QAT"},
        scores_by_bits,
    ),
}
