"""All that the replay of steps asks of CUDA."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Graphs:
    """Records graphs for one GPU. They share their memory, so each one's results last until any is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._last: torch.cuda.CUDAGraph | None = None  # a pool ends with its last graph

    @staticmethod
    def exist_on(device: torch.device) -> bool:
        """Whether the device has graphs."""
        return device.type == "cuda"

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """What replays the kernels of `work`, which do not run now; and its result, which each replay fills."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        # torch leaves its own stream current if a capture fails. Other threads may go on loading data.
        with (
            torch.cuda.device(self._device),
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, self._pool, torch.cuda.Stream(), capture_error_mode="thread_local"),
        ):
            result = work()
        self._last = graph
        return graph.replay, result

    @contextmanager
    def without_waiting(self) -> Iterator[None]:
        """Inside, a wait for the device raises. In a capture it would also leave torch's generator unusable."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch calls this a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            with warnings.catch_warnings(action="ignore"):
                torch.cuda.set_sync_debug_mode(before)
