"""Everything that imports numba: the compiler's driver, and the functions that generated code calls."""
