"""Measure the harm that a gap does, by the task's own measure and whatever the tolerance of the verdict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace

from mmdeploy_parity.compare.comparator import Comparator, P
from mmdeploy_parity.results.explanation import Summary
from mmdeploy_parity.results.loss import harmed_share
from mmdeploy_parity.settings import Tolerance

# The loss of one cause is measured on at most this many samples, since each takes a run of the reference.
SAMPLES_FOR_A_LOSS = 24


def summarise_harm(
    comparator: Comparator[P], names: Sequence[str], reference: Mapping[str, P], converted: Mapping[str, P]
) -> Summary:
    """Count what is lost, changed or invented. The rules of int8 serve every precision, so that losses compare."""
    lenient = copy(comparator)
    lenient.criteria = replace(comparator.criteria, tolerance=Tolerance.for_precision('int8', task=comparator.kind))
    return lenient.summarise(names, reference, converted)[0]


def measure_loss(comparator: Comparator[P], reference: Mapping[str, P], converted: Mapping[str, P]) -> float | None:
    """Return the share of the results that is harmed, over the samples of ``converted``."""
    return harmed_share(summarise_harm(comparator, list(converted), reference, converted))
