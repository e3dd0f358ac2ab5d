"""Compiles small ONNX graphs, with the loops in and around them, to machine code with numba.

`translate` writes one Python function for given dtypes and ranks; sizes may stay dynamic. `load`
compiles it, and is the only step that imports numba. Whatever might differ from onnxruntime, found
while translating or while running, raises `Declined` and leaves the work to onnxruntime.
"""

from op_kernels.numba_loops.checks import check
from op_kernels.numba_loops.compiled import load
from op_kernels.numba_loops.function import translate

__all__ = ["check", "load", "translate"]
