"""ONNX Runtime sessions and device selection."""
