"""Interleaved timing: every round runs every candidate, so that a noisy machine slows all alike."""

import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection

import torch

Candidates = Mapping[str, Callable[[], object]]
Builder = Callable[[], Callable[[], object]]

_SAMPLE_SECONDS = 0.004
_LONGEST_WAIT = 300  # after which a process takes the benchmark to have died


def medians(candidates: Candidates, rounds: int, settle: bool = True) -> dict[str, float]:
    """Each candidate's median seconds per call. Calls that take seconds need not `settle`."""
    calls = {}
    for name, candidate in candidates.items():
        if settle:
            _time(candidate, 2)
        calls[name] = max(1, round(_SAMPLE_SECONDS / _time(candidate, 1)))
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    order, shuffler = list(candidates), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(order)
        for name in order:
            if settle:
                candidates[name]()  # so that none pays for the caches and the heap that another left behind
            samples[name].append(_time(candidates[name], calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def _time(candidate: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        candidate()
    return (time.perf_counter() - start) / calls


def compare(
    title: str, cases: Mapping[str, Callable[[], Candidates]], threads: Sequence[int], rounds: int, repeats: int = 1
) -> None:
    """Print a column per case and thread count: the first candidate's time, and the others' ratios to it.

    Where tensors lie in memory can change a time by half, so each of `repeats` builds its candidates anew.
    """
    columns: dict[str, dict[str, str]] = {}
    for case, build in cases.items():
        built = [build() for _ in range(repeats)]
        for count in threads:
            torch.set_num_threads(count)
            columns[_heading(case, count)] = _cells([medians(candidates, rounds) for candidates in built])
    print_table(title, columns)


def compare_apart(title: str, cases: Mapping[str, Mapping[str, Builder]], threads: Sequence[int], rounds: int) -> None:
    """`compare`, with each candidate built and run in a fresh process, so that none inherits another's heap.

    They are forked, so this process must not have computed anything yet.
    """
    columns = {}
    for case, builders in cases.items():
        pipes, workers = {}, []
        for name, build in builders.items():
            pipes[name], theirs = multiprocessing.Pipe()
            workers.append(multiprocessing.get_context("fork").Process(target=_serve, args=(build, theirs)))
            workers[-1].start()
            theirs.close()
        for count in threads:
            samples: dict[str, list[float]] = {name: [] for name in builders}
            order, shuffler = list(builders), random.Random(0)
            for _ in range(rounds + 1):
                shuffler.shuffle(order)
                for name in order:
                    pipes[name].send(count)
                    samples[name].append(pipes[name].recv())
            columns[_heading(case, count)] = _cells([{n: statistics.median(times[1:]) for n, times in samples.items()}])
        for worker in workers:
            worker.terminate()
            worker.join()
    print_table(title, columns)


def _serve(build: Builder, pipe: Connection) -> None:
    candidate = build()
    while pipe.poll(_LONGEST_WAIT):
        torch.set_num_threads(pipe.recv())
        candidate()  # meanwhile, the last process's idle threads stop spinning
        pipe.send(_time(candidate, 1))


def _heading(case: str, threads: int) -> str:
    return f"{case}, {threads} thread{'s' * (threads > 1)}".lstrip(", ")


def _cells(runs: Sequence[Mapping[str, float]]) -> dict[str, str]:
    first, *rest = runs[0]
    base = statistics.median(run[first] for run in runs)
    cells = {first: f"{base * 1e6:.3g} µs" if base < 1e-3 else f"{base * 1e3:.4g} ms"}
    for name in rest:
        ratio = statistics.median(run[name] / run[first] for run in runs)
        cells[name] = f"{ratio:.{2 if ratio < 10 else 0}f}x"
    return cells


def print_table(title: str, columns: Mapping[str, Mapping[str, str]]) -> None:
    """Print cells, given by column and then by row."""
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name in dict.fromkeys(name for cells in columns.values() for name in cells):
        print(f"| {name} | {' | '.join(cells.get(name, '') for cells in columns.values())} |", flush=True)
