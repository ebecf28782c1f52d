"""Gives all ranks the same maxima for delayed scaling: the largest that any of them has seen."""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from qgrad.common.torch_private import after_backward, forward_hooks, is_joining, never_compiled, tree_leaves
from qgrad.nn.layers.base import QuantizedLayer
from qgrad.nn.layers.shared_bytes import share_packed_weights
from qgrad.nn.quantizers.ranges import histories_of


@torch.no_grad()
def reduce_histories(model: nn.Module, group: Any = None) -> None:
    """Take the maxima of delayed scaling over the ranks of `group`, by default all, in one all-reduce.

    Every rank must call this, after the backward pass. Under `DistributedDataParallel` it is called for you.
    """
    if not (histories := histories_of(model)):
        return
    buffers: list[Tensor] = []
    offers: list[Tensor] = []
    for history in histories:
        # A layer that has not run here holds the last common state. Negated, that wins only if it ran on no rank.
        for buffer in (history.maxima, history.latest, history.ended):
            buffers.append(buffer)
            offers.append((buffer.float() if history.has_run_alone else -buffer.float()).flatten())
        history.has_run_alone = False
    flat = torch.cat([offer.to(offers[0].device) for offer in offers])
    distributed.all_reduce(flat, distributed.ReduceOp.MAX, group)
    for buffer, values in zip(buffers, flat.abs_().split([buffer.numel() for buffer in buffers]), strict=True):
        buffer.copy_(values.view_as(buffer))


def reduce_with_gradients(wrapper: DistributedDataParallel) -> None:
    """Reduce the histories after each backward pass in which `wrapper` reduces the gradients.

    Every rank takes part in that pass, whichever layers it has used and whatever it has evaluated on its own. And
    it ends before the wrapper overwrites all buffers with rank 0's.
    """
    if _after_forward not in forward_hooks(wrapper):
        wrapper.register_forward_hook(_after_forward)


def _after_forward(wrapper: Any, inputs: Any, output: Any) -> None:
    _arrange_reduction(wrapper, output)


@never_compiled
def _arrange_reduction(wrapper: Any, output: Any) -> None:
    # Under `join`, a rank that has run out of data answers only the wrapper's own messages.
    if not (torch.is_grad_enabled() and wrapper.require_backward_grad_sync) or is_joining(wrapper):
        return
    if not any(history.training for history in histories_of(wrapper)):
        return

    def reduce() -> None:
        reduce_histories(wrapper, wrapper.process_group)

    # Queued twice over, so that it follows the callback in which the wrapper waits for its own messages.
    torch.autograd.graph.register_multi_grad_hook(
        _differentiable(output), lambda _: after_backward(lambda: after_backward(reduce)), mode="any"
    )


def _differentiable(output: Any) -> list[Tensor]:
    found = []
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor):
            found += [leaf] * leaf.requires_grad
        elif isinstance(leaf, dict):
            found += _differentiable(list(leaf.values()))
        elif hasattr(type(leaf), "__dataclass_fields__"):
            found += _differentiable([getattr(leaf, name) for name in leaf.__dataclass_fields__])
    return found


def _notice_wrapping(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or name != "module" or child is None:
        return
    if any(isinstance(module, QuantizedLayer) for module in child.modules()):
        reduce_with_gradients(parent)
        share_packed_weights(parent, child)


# A model is not told that it is being wrapped, and a layer cannot ask: on some rank it may never run.
nn.modules.module.register_module_module_registration_hook(_notice_wrapping)
