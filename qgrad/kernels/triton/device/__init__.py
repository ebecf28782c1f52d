"""Functions that run inside kernels. Each is the twin of its namesake in `portable`, which explains it.

Triton's own ways would change bits: `/` is approximate, `-x` is `0 - x`, and `minimum` drops NaN.
"""
