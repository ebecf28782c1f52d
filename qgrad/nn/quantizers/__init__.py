"""A quantizer is codecs, a source of their range and an estimator of the gradient."""

from qgrad.nn.quantizers import learned_scale, observers  # noqa: F401  (they register their choices)
