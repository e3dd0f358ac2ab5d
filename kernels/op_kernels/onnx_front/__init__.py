"""The ONNX front end: a model becomes a Python program whose ops are kernels. `translate` lists the steps."""
