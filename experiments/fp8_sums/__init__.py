"""The study of FP8 sums on tensor cores."""
