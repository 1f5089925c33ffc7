"""Data synthesis, training, evaluation and ONNX export of the model weights."""
