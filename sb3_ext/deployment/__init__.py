"""A raw policy as an ONNX file, for a robot that has neither torch nor an env."""
