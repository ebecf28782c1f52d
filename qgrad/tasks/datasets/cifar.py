"""CIFAR-10 and CIFAR-100. Their splits are the same for every seed."""

from pathlib import Path

import torch
from torch import Tensor

from qgrad.errors import SettingError, check_number
from qgrad.registry import register
from qgrad.tasks.data import BatchedSplit, Data, hold_out, limited
from qgrad.tasks.datasets.downloads import DOWNLOAD_FOLDER, downloading
from qgrad.tasks.datasets.pixels import pixels_for, shift_and_mirror
from qgrad.tasks.preprocessing import Pixels
from qgrad.tasks.readers.cifar_files import find_files, read_examples
from qgrad.tasks.trained_on import TrainedOn

# The last file holds the test split.
_FILES = {10: (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"), 100: ("train", "test")}


class _Images(BatchedSplit):
    def __init__(self, images: Tensor, labels: Tensor, pixels: Pixels, augment: bool = False) -> None:
        self.images, self.labels, self.pixels, self.augment = images, labels, pixels, augment

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        images = self.images[indices]
        return self.pixels.standardized(shift_and_mirror(images) if self.augment else images), self.labels[indices]


@register("data", "cifar10")
def cifar10(
    root: str | None = None,
    val_share: float = 0.1,
    limit: int | None = None,
    normalize: bool = True,
    augment: bool = True,
    trained_on: TrainedOn | None = None,
) -> Data:
    """CIFAR-10, from the files or the archive in `root`, or downloaded to ./data if that is not set."""
    return _cifar(10, root, val_share, limit, normalize, augment, trained_on)


@register("data", "cifar100")
def cifar100(
    root: str | None = None,
    val_share: float = 0.1,
    limit: int | None = None,
    normalize: bool = True,
    augment: bool = True,
    trained_on: TrainedOn | None = None,
) -> Data:
    """CIFAR-100 with its fine labels, from `root`, or downloaded to ./data if that is not set."""
    return _cifar(100, root, val_share, limit, normalize, augment, trained_on)


def _cifar(
    classes: int,
    root: str | None,
    val_share: float,
    limit: int | None,
    normalize: bool,
    augment: bool,
    trained_on: TrainedOn | None,
) -> Data:
    check_number("val_share", val_share, 0, 1, ends="()")
    files = _files_in(_download(classes) if root is None else Path(root).expanduser(), classes)
    *parts, test = (read_examples(place, content, classes) for place, content in files.items())
    images, labels = map(torch.cat, zip(*parts, strict=True))
    kept, held = hold_out(len(labels), val_share)
    kept = limited(kept, limit)
    train = images[kept]
    pixels = pixels_for(train.shape[1:], lambda: train, normalize, trained_on)
    return Data(
        train=_Images(train, labels[kept], pixels, augment),
        val=_Images(images[held], labels[held], pixels),
        test=_Images(*test, pixels),
        num_classes=classes,
        preprocessing=pixels,
    )


def _files_in(root: Path, classes: int) -> dict[str, bytes]:
    if not root.exists():
        raise SettingError(f"root={root} does not exist. Point it at the CIFAR files, or unset it to download.")
    files = find_files(root, _FILES[classes], classes)
    if files is None:
        raise SettingError(
            f"root={root} has neither cifar-{classes}-python.tar.gz nor all of its files: {', '.join(_FILES[classes])}."
        )
    return files


def _download(classes: int) -> Path:
    from torchvision import datasets

    source = getattr(datasets, f"CIFAR{classes}")
    with downloading(
        source.__name__, f"Put {source.filename} from {source.url} in a folder, and pass data.root=FOLDER."
    ):
        source(DOWNLOAD_FOLDER, train=False, download=True)
    return DOWNLOAD_FOLDER
