"""What every runtime looks like from outside."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

Arrays = Sequence[np.ndarray]

# Takes the inputs in the ONNX model's order and layout, and returns the outputs in order.
Engine = Callable[[Arrays], list[np.ndarray]]
