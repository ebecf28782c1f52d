"""The three matmuls of a product: coded operands, recipes and narrow accumulators."""
