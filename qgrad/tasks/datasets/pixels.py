"""Normalisation and augmentation of images that are held as bytes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from qgrad.errors import SettingError
from qgrad.tasks.preprocessing import Pixels
from qgrad.tasks.trained_on import TrainedOn, check_normalize, kept


def level_statistics(pixels: Tensor) -> tuple[float, float]:
    """The mean and standard deviation of bytes. They come from whole counts, so the thread count does not matter."""
    counts = list(enumerate(pixels.flatten().bincount().tolist()))
    total = max(1, pixels.numel())
    mean = sum(level * count for level, count in counts) / total
    return mean, (sum((level - mean) ** 2 * count for level, count in counts) / total) ** 0.5 or 1.0


def pixels_for(
    shape: Sequence[int],
    sample: Callable[[], Tensor],
    normalize: bool,
    trained_on: TrainedOn | None,
    white: int = 255,
    resizes: bool = False,
) -> Pixels:
    """Maps bytes as the model was trained to; else to mean 0 and deviation 1 in each channel of `sample`, or [0, 1]."""
    if (trained := kept(trained_on, Pixels)) is not None:
        check_normalize(normalize, trained.is_normalized)
        if trained.shape[0] != shape[0]:
            raise SettingError(f"The model was trained on images of {trained.shape[0]} channels, not {shape[0]}.")
        return replace(trained, shape=tuple(shape), resizes=resizes)
    figures = [level_statistics(channel) for channel in sample().unbind(1)] if normalize else [(0.0, float(white))]
    mean, std = zip(*figures, strict=True)
    return Pixels(tuple(shape), mean, std, normalize, resizes)


def shift_and_mirror(images: Tensor, reach: int = 4) -> Tensor:
    """Move each image by up to `reach` pixels each way over black, and mirror it half the time."""
    count, channels, height, width = images.shape
    top, left = torch.randint(2 * reach + 1, (2, count, 1))
    rows, columns = top + torch.arange(height), left + torch.arange(width)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    padded = functional.pad(images, [reach] * 4)
    strips = padded.gather(2, rows[:, None, :, None].expand(-1, channels, -1, padded.shape[3]))
    return strips.gather(3, columns[:, None, None, :].expand(-1, channels, height, -1))
