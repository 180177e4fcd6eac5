"""What every runtime looks like from outside."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

# Takes the inputs in the ONNX model's order and layout, and returns the outputs in order.
Engine = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
