"""Quantized weights, gradients and state for any optimizer.

Begin at `quantize`, then `stepper` and the two ways to step in `steps/`.

- What is quantized, and how: `settings`, `inventory`, `tensor_quantizer`, `stream`.
- Weights: `master_weights`, `exact_sums`, `weight_tracker`, `modes`.
- State: `state/`, `packed_state`, `state_dict`, `footprint`.
- Used on their own: `loss_scaling`, `exchange`, `muon`.
"""

from qgrad.optim.exchange import GradientExchange
from qgrad.optim.loss_scaling import LossScaler
from qgrad.optim.quantize import quantize_optimizer

__all__ = ["GradientExchange", "LossScaler", "quantize_optimizer"]
