"""A model as the integer program that a chip runs, and the files that hold one: npz and QONNX."""
