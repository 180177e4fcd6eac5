"""Samples of several sizes. A search for causes cuts and fits at one size, so it takes those of one."""

from __future__ import annotations

from dataclasses import replace

from mmdeploy_parity.check.interfaces import Evidence, ModelResults


def at_one_shape(evidence: Evidence, source: ModelResults) -> Evidence:
    """Return the samples of the input shape at which the converted model is furthest from its source."""
    groups: dict[tuple, list] = {}
    for sample in evidence.samples:
        groups.setdefault(tuple(array.shape for array in evidence.task.feed(sample)), []).append(sample)
    parts = [replace(evidence, samples=samples) for samples in groups.values()]
    if len(parts) == 1:
        return evidence

    def badness(part: Evidence) -> tuple[bool, float]:
        judgement = part.judge(source.predictions, evidence.converted.predictions)
        return judgement.fails, judgement.gap

    return max(parts, key=badness)
