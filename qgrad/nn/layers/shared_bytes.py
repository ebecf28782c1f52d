"""Gives all ranks the packed weights of the first, as `DistributedDataParallel` does with other parameters."""

from typing import Any

import torch
from torch import distributed, nn

from qgrad.nn.packing.packed_weight import PackedParameter
from qgrad.nn.packing.self_describing import from_record


def share_packed_weights(wrapper: Any, model: nn.Module) -> None:
    """While `wrapper` is being built: broadcast the bytes, and keep it from writing to their stand-ins."""
    packed = {
        name: parameter.held
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if isinstance(parameter, PackedParameter) and name not in wrapper.parameters_to_ignore
    }
    wrapper.parameters_to_ignore = {*wrapper.parameters_to_ignore, *packed}
    group = wrapper.process_group
    for held in dict.fromkeys(packed.values()):
        length = torch.tensor(len(held.stored), device=held.stored.device)  # it may depend on the values
        distributed.broadcast(length, group=group, group_src=0)
        stored = held.stored if distributed.get_rank(group) == 0 else held.stored.new_empty(int(length))
        distributed.broadcast(stored, group=group, group_src=0)
        code, _, has_fixed_scales = from_record(stored, [held.coding.codec])
        held.take(code, has_fixed_scales)
