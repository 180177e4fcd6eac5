"""The places in mmdet's heads at which imitations step in. Each works on the instance, so subclasses are served."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from mmdeploy_parity.explain.causes.detector import intercept
from mmdeploy_parity.explain.causes.export import Head

Instances = Any


@contextmanager
def with_settings(settings: dict, **changes: Any) -> Iterator[None]:
    """Change a head's ``test_cfg`` in place, which is the only way to reach every reader of it."""
    before = dict(settings.items())
    for key, value in changes.items():
        settings[key] = value
    try:
        yield
    finally:
        for key in changes:
            if key in before:
                settings[key] = before[key]
            else:
                del settings[key]


def before_nms(head: Head, edit: Callable[[Instances], Instances]) -> AbstractContextManager:
    """Edit a dense head's candidates, which have their final scores, just before NMS."""

    def around(post_process: Callable, results: Instances, **arguments: Any) -> Instances:
        if results.scores.ndim > 1:  # A head such as PAA's selects among all classes in its own way.
            return post_process(results=results, **arguments)
        if 'score_factors' in results:
            results.scores = results.scores * results.pop('score_factors')
        return post_process(results=edit(results), **arguments)

    return intercept(head.module, _nms_method(head), around)


def after_nms(head: Head, edit: Callable[[Instances], Instances]) -> AbstractContextManager:
    """Edit the boxes that a head keeps for one image. They come sorted by score."""
    return intercept(head.module, _nms_method(head), lambda predict, **arguments: edit(predict(**arguments)))


def _nms_method(head: Head) -> str:
    own = dict(BBoxHead='_predict_by_feat_single', RTMDetInsHead='_bbox_mask_post_process')
    return own.get(head.kind, '_bbox_post_process')


def top_indices(scores: torch.Tensor, count: int) -> torch.Tensor:
    return scores.topk(min(count, len(scores))).indices
