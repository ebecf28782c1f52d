"""ONNX files by way of torch's exporter, and what all ONNX files share.

Begin at `standard`, which takes these steps through `exporter`.

- Tracing: `signature`, `axes`, `marks`, `tracing`.
- Turning marks into nodes: `sites`, `traced_graph`, `rewriting`, `integer_products`, `graphs`.
- Operations with a form of their own: `attention`, `pooling`, `recurrent`, `resizing`.
- Checking the file: `checking`.
"""
