"""How two models' output tensors compare."""

from __future__ import annotations

from typing import Literal

from mmdeploy_parity.results.base import Result


class TensorSummary(Result):
    """How two models' outputs compare over a set of samples."""

    kind: Literal['tensors'] = 'tensors'
    samples: int = 0
