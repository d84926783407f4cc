"""float64 samples whose range is hard to divide into bins."""

import sys

AWKWARD_VALUES = {
    "rounding": [1.0, 1.0 + 2**-52],
    "zero": [0.0, 0.0],
    "constant": [-3.0, -3.0],
    "huge_constant": [1e20, 1e20],
    "largest": [sys.float_info.max, sys.float_info.max],
    "widest": [-sys.float_info.max, sys.float_info.max],
    "tiny": [1e-300, 3e-300],
    "tiny_constant": [1e-200, 1e-200],
    "subnormal": [0.0, 5e-324],
}
