"""ONNX files by way of torch's exporter, and what all ONNX files share."""
