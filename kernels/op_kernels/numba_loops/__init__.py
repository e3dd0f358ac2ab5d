"""Compiles small ONNX loop bodies, together with the loop around them, to machine code with numba.

`translate` writes one Python function for given dtypes and ranks; shapes stay dynamic. `load`
compiles it, and is the only step that imports numba. Whatever might differ from onnxruntime, found
while translating or while running, raises `Declined` and leaves the work to onnxruntime.
"""

from op_kernels.numba_loops.chunk import Chunk, load
from op_kernels.numba_loops.graphs import check
from op_kernels.numba_loops.loop import translate
from op_kernels.numba_loops.translation import Declined, Translation

__all__ = ["Chunk", "Declined", "Translation", "check", "load", "translate"]
