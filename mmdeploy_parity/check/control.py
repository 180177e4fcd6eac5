"""What the negative controls need to know of a stage's inputs."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np

from mmdeploy_parity.check.interfaces import Evidence, Task
from mmdeploy_parity.compare.control import Arrays, altered, are_identical, spread_over
from mmdeploy_parity.errors import RunnerError, log_error
from mmdeploy_parity.results.report import Limit

IGNORES_INPUT = (
    'The model gives the very same outputs for any input, so agreement proves nothing. '
    'An export does that when it has traced the result as a constant.'
)

_SAMPLES_SEEN = 4
_SIDE = 16
# Two inputs are near duplicates unless they differ by this share of their contrast.
_UNLIKE = 0.3


def samples_differ(evidence: Evidence) -> bool:
    """Whether the inputs differ so much that results which do not are suspect. Duplicates rightly give one result."""
    samples = spread_over(evidence.samples, _SAMPLES_SEEN)
    if len(samples) < 2:
        return False
    sketches = [_sketch(evidence.task, sample) for sample in samples]
    unlike = [any(map(_are_unlike, first, second)) for first, second in combinations(sketches, 2)]
    return 2 * sum(unlike) >= len(unlike)


def input_limits(evidence: Evidence) -> list[Limit]:
    """Where the samples do not show it, run other inputs to see that the model responds to them."""
    converted = evidence.converted
    # The simulator takes only its own samples, but it cannot respond to more than the ONNX model does.
    engine = converted.runner.engine or (evidence.source.runner.engine if evidence.source else None)
    if engine is None or converted.model.processes_images:
        return []
    if evidence.comparator.following(evidence.names, converted.predictions, converted.predictions) is not None:
        return []
    try:
        feed = [np.asarray(array) for array in evidence.task.feed(evidence.samples[0])]
        if any(array.dtype.kind not in 'fiub' for array in feed):  # Such as text, which cannot be altered blindly.
            return []
        outputs = [np.array(output) for output in engine(feed)]
        if not all(are_identical(outputs, engine(other)) for other in altered(feed)):
            return []
    except RunnerError as error:  # To refuse an input is to respond to it.
        log_error(error)
        return []
    return [Limit(verdict='inconclusive', reason=IGNORES_INPUT)]


def _sketch(task: Task, sample: Any) -> Arrays:
    """Return a sample's picture or its inputs at a low resolution, at which noise and small shifts vanish."""
    picture = task.picture(sample)
    arrays = map(np.asarray, task.feed(sample)) if picture is None else [picture]
    return [_shrunk(array) for array in arrays if array.dtype.kind in 'fiub' and array.size]


def _shrunk(array: np.ndarray) -> np.ndarray:
    for axis, length in enumerate(array.shape):
        if length > _SIDE:
            parts = np.array_split(array, _SIDE, axis)
            array = np.stack([part.mean(axis, np.float32) for part in parts], axis)
    return array.astype(np.float64)


def _are_unlike(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return True
    change, contrast = second - first, max(first.std(), second.std())
    return bool(change.std() > _UNLIKE * contrast or abs(change.mean()) > contrast)
