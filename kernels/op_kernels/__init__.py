"""Kernels: the identity kernel, generated Python, and the ONNX front end with its back ends."""
