"""Tells which forward pass, backward pass or optimizer's step is under way."""

import itertools

from qgrad.common.torch_private import after_backward, backward_task

OPTIMIZER_STEP = "optimizer step"

# Shared by all threads, because on an accelerator the backward pass runs in another one.
_pass_numbers = itertools.count()
_enclosing_tasks: list[int] = []
_open_passes: list[int] = []


def open_forward_pass() -> None:
    """Note that a whole model has been called."""
    _open_passes.append(next(_pass_numbers))


def close_forward_pass() -> None:
    """Note that the innermost such call has ended."""
    if _open_passes:
        _open_passes.pop()


def forget_forward_passes() -> None:
    """Drop the passes that are open, since nobody will tell of their end."""
    _open_passes.clear()


def forward_pass() -> object:
    """What identifies the forward pass under way, or None outside a call to a whole model."""
    return ("forward", _open_passes[0]) if _open_passes else None


def backward_pass() -> object:
    """What identifies the backward pass under way, or None outside one."""
    task = backward_task()
    return None if task is None else ("backward", _enclosing_tasks[0] if _enclosing_tasks else task)


def note_recomputation() -> None:
    """A site is running forward. Within a backward pass, any that a reentrant checkpoint starts next is part of it."""
    if (task := backward_task()) is None:
        _enclosing_tasks.clear()  # an error may have skipped the callback
    elif not _enclosing_tasks:
        _enclosing_tasks.append(task)
        after_backward(_enclosing_tasks.clear)
