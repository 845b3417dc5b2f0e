"""The classes, the networks' ONNX templates and inference."""
