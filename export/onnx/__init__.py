"""ONNX export, model metadata and quantisation."""
