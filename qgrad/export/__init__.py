"""Files that take a model out of qgrad: packed weights, and plain integers."""
