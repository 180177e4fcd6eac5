"""COCO's mAP of each model, and how sure the difference is. Figures run from 0 to 1, as mmdet's do."""

from __future__ import annotations

from typing import Literal, Optional

from mmdeploy_parity.results.base import Result

Metric = Literal['bbox', 'segm']
# The name of the reference, where that is not PyTorch as it is.
ACCEPTING = 'with the accepted causes'


class Scores(Result):
    """One model's average precision. A figure is None where the annotations hold no such object."""

    model: str
    map: float
    map_50: Optional[float] = None
    map_75: Optional[float] = None
    by_size: dict[str, Optional[float]] = {}
    by_class: dict[str, Optional[float]] = {}


class Accuracy(Result):
    """The mAP of every runner on the annotated images.

    Attributes:
        models: PyTorch as it is, with no imitation, comes first, and the stage's converted model last.
        drop: The first model's mAP less the last one's.
        drop_interval: The 95% interval of the drop, from a paired bootstrap over the images.
    """

    metric: Metric
    images: int
    models: list[Scores]
    drop: float
    drop_interval: Optional[tuple[float, float]] = None


class OwnMetric(Result):
    """A figure of the model config's evaluator, in that evaluator's units.

    Attributes:
        values: By model, from PyTorch as it is to the stage's converted model.
        lost: For a headline figure, the share of the reference's that the converted model loses.
        drop: For a headline figure, that of PyTorch as it is less the converted model's, on a scale of 0 to 1.
    """

    name: str
    samples: int
    values: dict[str, float]
    lost: Optional[float] = None
    drop: Optional[float] = None
