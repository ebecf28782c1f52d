"""Image data sets. Their splits are the same for every seed."""

from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from qgrad.errors import SettingError, check_number
from qgrad.registry import register
from qgrad.tasks.data import Data, hold_out, limited
from qgrad.tasks.datasets.downloads import DOWNLOAD_FOLDER, downloading
from qgrad.tasks.datasets.pixels import pixels_for
from qgrad.tasks.readers import idx
from qgrad.tasks.trained_on import TrainedOn

Examples = tuple[Tensor, Tensor]


@register("data", "digits")
def digits(
    val_share: float = 0.1, limit: int | None = None, normalize: bool = True, trained_on: TrainedOn | None = None
) -> Data:
    """scikit-learn's 1,797 handwritten digits of 8x8 pixels. A fifth is held out for the test."""
    from sklearn.datasets import load_digits

    bunch = load_digits()
    examples = torch.tensor(bunch.images, dtype=torch.uint8), torch.tensor(bunch.target, dtype=torch.int64)
    rest, test = (_pick(examples, part) for part in hold_out(len(bunch.target), 0.2))
    return _grey_images(rest, test, val_share, limit, normalize, trained_on, white=16)


@register("data", "mnist")
def mnist(
    root: str | None = None,
    val_share: float = 0.1,
    limit: int | None = None,
    normalize: bool = True,
    trained_on: TrainedOn | None = None,
) -> Data:
    """MNIST, from the IDX files in `root`, or downloaded to ./data if that is not set."""
    return _grey_images(*_read_idx_set("MNIST", root), val_share, limit, normalize, trained_on)


@register("data", "fashion_mnist")
def fashion_mnist(
    root: str | None = None,
    val_share: float = 0.1,
    limit: int | None = None,
    normalize: bool = True,
    trained_on: TrainedOn | None = None,
) -> Data:
    """Fashion-MNIST, from the IDX files in `root`, or downloaded to ./data if that is not set."""
    return _grey_images(*_read_idx_set("FashionMNIST", root), val_share, limit, normalize, trained_on)


def _read_idx_set(name: str, root: str | None) -> tuple[Examples, Examples]:
    files = _download(name) if root is None else _files_in(Path(root).expanduser(), name)
    train, test = (_read_pair(*(files[file] for file in idx.FILES[at : at + 2])) for at in (0, 2))
    return train, test


def _files_in(root: Path, name: str) -> dict[str, Path]:
    if not root.is_dir():
        raise SettingError(f"root={root} is not a folder. Point it at the IDX files, or unset it to download.")
    files = max((idx.find_files(folder) for folder in (root, root / name / "raw", root / "raw")), key=len)
    if missing := [file for file in idx.FILES if file not in files]:
        raise SettingError(f"root={root} lacks {', '.join(missing)} (gzipped or not).")
    return files


def _download(name: str) -> dict[str, Path]:
    from torchvision import datasets

    with downloading(name, f"Put {', '.join(idx.FILES)}, gzipped or not, in a folder, and pass data.root=FOLDER."):
        getattr(datasets, name)(DOWNLOAD_FOLDER, download=True)
    return _files_in(DOWNLOAD_FOLDER, name)


def _read_pair(image_file: Path, label_file: Path) -> Examples:
    images, labels = idx.read_idx(image_file, dims=3), idx.read_idx(label_file, dims=1)
    if len(images) != len(labels):
        raise SettingError(f"{image_file} has {len(images)} images, but {label_file} {len(labels)} labels.")
    if labels.max() > 9:
        raise SettingError(f"{label_file} has the label {labels.max()}, but there are ten classes.")
    return images, labels.long()


def _pick(examples: Examples, indices: Tensor) -> Examples:
    return examples[0][indices], examples[1][indices]


def _grey_images(
    examples: Examples,
    test: Examples,
    val_share: float,
    limit: int | None,
    normalize: bool,
    trained_on: TrainedOn | None,
    white: int = 255,
) -> Data:
    check_number("val_share", val_share, 0, 1, ends="()")
    kept, held = hold_out(len(examples[1]), val_share)
    train, val = _pick(examples, limited(kept, limit)), _pick(examples, held)
    pixels = pixels_for((1, *train[0].shape[1:]), lambda: train[0][:, None], normalize, trained_on, white)

    def split(images: Tensor, labels: Tensor) -> TensorDataset:
        return TensorDataset(pixels.standardized(images.unsqueeze(1)), labels)

    return Data(train=split(*train), val=split(*val), test=split(*test), num_classes=10, preprocessing=pixels)
