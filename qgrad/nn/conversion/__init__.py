"""Carrying a policy out on a model, taking it back, and reporting what it covers.

Begin at `convert`, which has the public functions. `record` is what a quantized model remembers of them.

- Giving layers their sites: `install`, `replace`, `new_layers`, `exact_sums`.
- Folding BatchNorm: `pairs`, `foldable`, `folding`, `stored_folds`.
- What a pass reveals: `first_pass`, `causality`, `padded_passes`, `padded_experts`.
- Ranges from data: `calibration`, `empty_ranges`, `post_training`, `signatures`.
- Packed weights: `pack`, `packed_sites`.
- Reports: `coverage`, `products`.
"""
