"""Normalisation and augmentation of images that are held as bytes."""

import torch
from torch import Tensor
from torch.nn import functional


def level_statistics(pixels: Tensor) -> tuple[float, float]:
    """The mean and standard deviation of bytes. They come from whole counts, so the thread count does not matter."""
    counts = list(enumerate(pixels.flatten().bincount().tolist()))
    total = max(1, pixels.numel())
    mean = sum(level * count for level, count in counts) / total
    return mean, (sum((level - mean) ** 2 * count for level, count in counts) / total) ** 0.5 or 1.0


class Levels:
    """Maps bytes to floats: to mean 0 and deviation 1 in each channel of `images`, or without them to [0, 1]."""

    def __init__(self, images: Tensor | None) -> None:
        figures = [(0.0, 255.0)] if images is None else [level_statistics(channel) for channel in images.unbind(1)]
        self.mean, self.std = torch.tensor(figures).T[..., None, None]

    def __call__(self, images: Tensor) -> Tensor:
        return images.float().sub_(self.mean).div_(self.std)


def shift_and_mirror(images: Tensor, reach: int = 4) -> Tensor:
    """Move each image by up to `reach` pixels each way over black, and mirror it half the time."""
    count, channels, height, width = images.shape
    top, left = torch.randint(2 * reach + 1, (2, count, 1))
    rows, columns = top + torch.arange(height), left + torch.arange(width)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    padded = functional.pad(images, [reach] * 4)
    strips = padded.gather(2, rows[:, None, :, None].expand(-1, channels, -1, padded.shape[3]))
    return strips.gather(3, columns[:, None, None, :].expand(-1, channels, height, -1))
