"""How two models compare on a task that has one result for each sample."""

from __future__ import annotations

from typing import Literal, Optional

from mmdeploy_parity.results.base import Result
from mmdeploy_parity.results.control import Control
from mmdeploy_parity.results.estimate import Estimate

TaskName = Literal['classification', 'segmentation', 'keypoints', 'text', 'embedding', 'multi_label', 'poses']


class TaskSummary(Result):
    """The task's own measure, with the reference's results as the truth.

    Attributes:
        results: How many labels, pixels, keypoints, texts or vectors were compared.
        changed: How many of them differ, and ``tied`` how many more do where the reference's own margin is rounding.
        loss: The share of the results that is lost. For masks, one less the mean IoU.
        drift: The mean of the task's continuous error.
        figures: Further measures, by name.
        faults: What is wrong whatever the limits, in sentences.
        unmeasurable: Why these samples cannot show a loss, in a sentence.
        rules: Set for final results in the original image. The strict rules count samples or keypoints, not pixels.
        by_class: The IoU of each class, by its name.
        score_error: The mean size of the error in a keypoint's score.
        raw_error: The error of the raw outputs, relative to their spread, that three samples in four stay within.
    """

    kind: TaskName
    samples: int = 0
    results: int = 0
    changed: int = 0
    tied: int = 0
    loss: Optional[Estimate] = None
    drift: Optional[Estimate] = None
    figures: dict[str, float] = {}
    faults: list[str] = []
    unmeasurable: Optional[str] = None
    raw_error: Optional[float] = None
    non_finite_samples: int = 0
    rules: Optional[Literal['strict', 'loss']] = None
    by_class: dict[str, float] = {}
    score_error: Optional[Estimate] = None
    control: Optional[Control] = None

    @property
    def disagreeing(self) -> int:
        """How many results break the strict rules."""
        return self.changed if self.rules == 'strict' else 0
