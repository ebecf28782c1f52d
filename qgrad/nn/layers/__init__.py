"""What a layer's class gains when it is quantized, for each kind of layer.

Begin at `base`, which has a layer's forward pass, and at `state`, which has what the layer holds.

- Kinds of layer: `stock`, `one_product`, `attention`, `experts`, `folded`, `modules`.
- Other readers of a weight: `lending`, `cached_weights`, `data_parallel`.
- peft: `adapters`, `parameter_adapters`, `merging`.
- Tools: `walking`, `registrations`, `nested`.
"""
