"""Matrix products of rounded operands: the cards, the carriers that they multiply in, and the kernels that do it."""
