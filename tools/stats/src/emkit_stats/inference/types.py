"""NumPy array type aliases, and `Scale`, the range of values that a score can have."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]


class Scale(NamedTuple):
    low: float
    high: float
    is_rate: bool = False

    @property
    def width(self) -> float:
        return self.high - self.low


PERCENT, PROBABILITY, RATE = Scale(0, 100), Scale(0, 1), Scale(0, 1, is_rate=True)
UNBOUNDED = Scale(-math.inf, math.inf)
