"""The built-in back ends for ONNX regions."""
