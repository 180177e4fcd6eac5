"""How two models' output tensors compare."""

from __future__ import annotations

from typing import Literal, Optional

from mmdeploy_parity.results.base import Result
from mmdeploy_parity.results.control import Control


class Pooled(Result):
    """One output's figures over all samples together.

    Attributes:
        holds: What its values are, which decides how ``error`` is measured.
        error: The relative L2 error; for probabilities, of those that are not near zero. For labels, the share that
            differs, leaving out a background that both sides agree on.
        changed: For labels, how many differ among ``labels``, and ``is_map`` whether a sample has many.
        variation: How much the reference varies from sample to sample, relative to its size.
        signal_error: The error relative to that variation, and ``following`` the converted model's variation.
        score_step: For logits over a deep background, the mean change in the sigmoid of those near zero.
    """

    holds: Literal['values', 'probabilities', 'labels', 'rounded values'] = 'values'
    error: float = 0.0
    changed: int = 0
    labels: int = 0
    is_map: bool = False
    variation: Optional[float] = None
    signal_error: Optional[float] = None
    following: Optional[float] = None
    score_step: Optional[float] = None


class OutputGap(Result):
    """How one output compares. Apart from ``pooled``, the figures are the worst over the samples in which it is finite.

    Attributes:
        relative_l2: The error of the whole tensor. For integers, the share of values that differ.
        slice_relative_l2: The error of ``worst_slice``, pooled over the samples.
        cosine: For information only: it can be 0.99999 while a part of the tensor is lost.
        mismatch: Why the two sides cannot be compared, such as a difference in shape.
        reference_value: With ``converted_value``, the pair that differs most in ``worst_sample``.
    """

    name: str
    shape: list[int] = []
    relative_l2: Optional[float] = None
    worst_sample: Optional[str] = None
    slice_relative_l2: Optional[float] = None
    worst_slice: Optional[str] = None
    max_abs_error: Optional[float] = None
    cosine: Optional[float] = None
    reference_value: Optional[float] = None
    converted_value: Optional[float] = None
    non_finite_samples: int = 0
    mismatch: Optional[str] = None
    pooled: Optional[Pooled] = None

    @property
    def error(self) -> float:
        """The smallest tolerance at which the finite values would pass."""
        return max(self.relative_l2 or 0.0, self.slice_relative_l2 or 0.0)


class TensorSummary(Result):
    """How two models' outputs compare over a set of samples.

    Attributes:
        max_relative_l2: The largest error of any output or slice, where there is a finite one.
        non_finite_reference: Whether the reference itself holds NaN or infinity.
        blank: Whether both sides are empty or zero throughout.
        suggested_task: The task that the outputs look like.
    """

    kind: Literal['tensors'] = 'tensors'
    samples: int = 0
    max_relative_l2: Optional[float] = None
    non_finite_samples: int = 0
    non_finite_reference: bool = False
    blank: bool = False
    outputs: list[OutputGap] = []
    suggested_task: Optional[str] = None
    control: Optional[Control] = None
