"""The kernels of the products: rounding into carriers, delayed scaling, and the sums of tensor cores."""
