"""Ways out of qgrad for a model: packed files, plain integers, and a plain model with the coded weights."""
