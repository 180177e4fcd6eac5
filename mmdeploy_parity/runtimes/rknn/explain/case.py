"""What the search for causes is given, and what it tries."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.explain.causes.base import Cause, Family
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.results.explanation import Experiment, Finding, Status
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator

Edit = Callable[[Arrays], list[np.ndarray]]


# Takes the outputs for each sample.
Judge = Callable[[Sequence[Arrays]], Judgement]


@dataclass(frozen=True)
class BuildCase:
    """An RKNN model that departs from its ONNX model.

    Attributes:
        simulator: The live build, which is run but never replaced. Without it the model is built again.
        inputs: For each sample, what the ONNX model takes.
        fed: For each sample, what the application passes to ``inference``.
        takes_bgr: Whether the model's colour order is BGR, where that is known.
        modules: The PyTorch model's module paths, where they are known.
        shipped: The build that ships, if its mean and std are wrong. ``model`` then has the right ones.
        task: The kind of the comparator behind ``judge``.
        outputs: What ``simulator`` has returned for ``fed``, if that was kept.
    """

    model: RknnModel
    simulator: Simulator | None
    inputs: Sequence[Arrays]
    fed: Sequence[Arrays]
    judge: Judge
    takes_bgr: bool | None = None
    modules: Collection[str] = ()
    shipped: RknnModel | None = None
    task: str = 'tensors'
    outputs: Sequence[Arrays] | None = None


@dataclass(frozen=True, eq=False)
class BuildChange:
    """A change that undoes one suspected cause and nothing else.

    Attributes:
        cause: None for a difference that has no known cause.
        method: The change, in a sentence.
        tensor: The first faulty tensor, if the fault lies within the graph.
        feed: Changes one sample's raw inputs.
        replaces_feed: Whether the right arrays are fed in place of the application's, whatever those are.
        calibration: Changes one raw calibration sample.
        adds_calibration: Whether test samples join the calibration data. None is judged by a build that saw it.
        fp16_tensors: The tensors that an int8 build keeps in fp16.
        host_nodes: The nodes that run in fp32 on the host.
        output_order: For each output, its position among those that the model returns.
        corrects_settings: Whether the case's right mean and std take the place of those that ship.
        exact_tensors: The results of ``host_nodes`` that are taken from an fp32 run of the whole model.
        advice: What to do in this case, where the cause's own advice is too general.
    """

    cause: Cause | None
    where: str
    evidence: str
    method: str
    feed: Edit | None = None
    replaces_feed: bool = False
    tensor: str = ''
    calibration: Edit | None = None
    adds_calibration: bool = False
    fp16_tensors: Sequence[str] = ()
    host_nodes: Collection[str] = ()
    output_order: Sequence[int] = ()
    corrects_settings: bool = False
    exact_tensors: Collection[str] = ()
    advice: str = ''

    @property
    def changes_feed(self) -> bool:
        return self.replaces_feed or self.corrects_settings or self.feed is not None

    @property
    def family(self) -> Family | None:
        return self.cause.family if self.cause else None

    @property
    def id(self) -> str | None:
        return self.cause.id if self.cause else None

    def finding(self, status: Status, remark: str = '', experiment: Experiment | None = None) -> Finding:
        """Return its cause's finding. ``remark`` follows the evidence."""
        if self.cause is None:
            raise ValueError('A change without a cause has no finding.')
        evidence = ' '.join(filter(None, [self.evidence, self.advice, remark]))
        finding = self.cause.finding(status, self.where, evidence=evidence, experiment=experiment)
        finding.advice = self.advice or finding.advice
        return finding
