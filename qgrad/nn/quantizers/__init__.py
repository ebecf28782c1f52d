"""A quantizer is codecs, a source of their range and an estimator of the gradient.

Begin at `quantizer`, whose `forward` is one tensor's way through a site.

- Ranges: `ranges`, `observers`, `histogram`, `past_ranges`, `saved_ranges`, `tensor_scale`.
- Learned scales: `learned_scale`, `scale_steps`, `untrained`.
- Gradients: `functions`, `estimators`, `own_gradients`.
- Padding: `padding`, `real_scales`.
- Sites that are no layer's own: `families`, `averages`, `borrowed`, and the `watchers` of a model's calls.
"""

from qgrad.nn.quantizers import learned_scale, observers  # noqa: F401  (they register their choices)
