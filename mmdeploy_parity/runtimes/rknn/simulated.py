"""An RKNN build that is alive in the simulator. Needs neither torch nor an OpenMMLab package."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, Rung, Side, Task
from mmdeploy_parity.compare.comparator import Judgement, P
from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.explain.explanation import Explanation, Search
from mmdeploy_parity.files import absolute
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.runners.engine import Arrays
from mmdeploy_parity.runtimes.onnxruntime import OnnxModel, fingerprint_of
from mmdeploy_parity.runtimes.rknn.calibrated import calibrating_samples
from mmdeploy_parity.runtimes.rknn.explain.case import BuildCase
from mmdeploy_parity.runtimes.rknn.explain.contract import input_contract
from mmdeploy_parity.runtimes.rknn.explain.search import explain_case, overflow_warning
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import RUNTIME, Simulator
from mmdeploy_parity.samples.names import Sample, seeded_subset
from mmdeploy_parity.settings import ParitySettings
from mmdeploy_parity.store.spool import Mapped, Spool

_SAMPLES_TO_SEARCH = 64


class SimulatedModel(ConvertedModel):
    """A build with the user's own settings, called as those settings demand or as the user's program calls it.

    Args:
        source: The ONNX model that it is compared with.
        fed: Gives what the user's program passes to ``inference`` for a sample.
        join: Turns the outputs of a repaired build into those of the user's model.
    """

    made_by = 'onnx2rknn'

    def __init__(
        self,
        built: RknnModel,
        simulator: Simulator,
        files: Sequence[Path],
        source: ConvertedModel,
        settings: ParitySettings,
        *,
        fed: Callable[[Any], Arrays] | None = None,
        join: Callable[[Arrays], Arrays] = list,
    ):
        super().__init__(RUNTIME, built.build.precision, files, source)
        self.built = built
        self.simulator = simulator
        self._settings = settings
        self._fed = fed
        self._join = join

    def right_feed(self, task: Task, sample: Sample) -> Arrays:
        """Return what ``inference`` is meant to be passed."""
        return self.built.right_feed(task.feed(sample))

    def feed(self, task: Task, sample: Sample) -> Arrays:
        """Return what ``inference`` is passed."""
        return self._fed(sample) if self._fed else self.right_feed(task, sample)

    def open(self, task: Task[P]) -> Rung[P]:
        def outputs(sample: Sample) -> Arrays:
            return self._join(self.built.infer(self.simulator, self.feed(task, sample)))

        return Rung(lambda sample: task.decode(sample, outputs(sample)), outputs, cache_key=task.cache_key(self))

    def calibrated_on(self, task: Task, samples: Sequence[Sample]) -> set[str]:
        return calibrating_samples(self.built, samples, lambda sample: self.right_feed(task, sample), task.picture)

    def not_checked(self) -> list[str]:
        sentences = ['A board. The simulator is not the chip; --bundle writes what it takes to check one.']
        if self._fed is None:
            sentences.append('What your program feeds: the feed was derived from the settings. Give yours with --fed.')
        return sentences

    def remarks(self, evidence: Evidence, judgement: Judgement, findings: Sequence[Finding]) -> Explanation:
        remarks = Explanation(unexplained=False)
        inputs = Mapped(evidence.task.feed, evidence.samples)
        remarks.attachments = input_contract(self.built, inputs, takes_bgr=evidence.task.takes_bgr)
        if judgement.passes and not findings and self.precision == 'fp16' and self._settings.explain:
            remarks.notes += filter(None, [overflow_warning(self.built, inputs)])
        return remarks

    def case(self, evidence: Evidence, source: Side) -> BuildCase:
        """Return the build against its ONNX model, in the form that explaining and repairing take."""
        task, samples = evidence.task, evidence.samples
        inputs = Spool(map(task.feed, samples))
        fed = Spool(self.feed(task, sample) for sample in samples)
        judge = evidence.judge_against(source.predictions)

        def judge_joined(outputs: Sequence[Arrays]) -> Judgement:
            return judge(Mapped(self._join, outputs))

        return BuildCase(self.built, self.simulator, inputs, fed, judge_joined, task.takes_bgr, task.module_paths)

    def explain(self, evidence: Evidence, source: Side, search: Search) -> None:
        """Find the causes, in a worker of its own: the build that ships stays alive."""
        explanation = search.explanation
        search.progress.plan('any experiment in the simulator')
        search.progress.check_time()
        if evidence.judge(source.predictions, source.predictions).summary.non_finite_samples:
            explanation.notes.append('No cause was sought, since the ONNX model itself gives NaN or infinity.')
            return
        part = _part_to_search(evidence, source, search)
        if len(part.samples) < len(evidence.samples):
            count = plural(len(part.samples), evidence.comparator.sample_noun)
            explanation.notes.append(f'The experiments in the simulator were run on {count} of the set.')
        accepted = explain_case(self.case(part, source), search, self._settings.rknn_python)
        if accepted:
            explanation.accepted_converted = part.decoded(Mapped(self._join, accepted))


class HostedModel(SimulatedModel):
    """A build from a deploy config, called as mmdeploy's wrapper calls it.

    Args:
        host_normalises: Whether mean and std are applied before the model, not inside it.
    """

    def __init__(
        self,
        simulator: Simulator,
        files: Sequence[Path],
        settings: ParitySettings,
        *,
        host_normalises: bool,
        rebuilt: bool = False,
    ):
        source = OnnxModel([simulator.build.onnx_file], precision='fp32')
        super().__init__(RknnModel(simulator.build), simulator, files, source, settings)
        self.rebuilt = rebuilt
        self.host_normalises = host_normalises

    def right_feed(self, task: Task, sample: Sample) -> Arrays:
        arrays = task.feed(sample) if self.host_normalises else task.raw_feed(sample)
        return [port.feed(np.asarray(array)) for port, array in zip(self.built.ports, arrays)]

    def fingerprint(self, digest: Callable[[Path], str]) -> object | None:
        # Two exports of one build differ in their bytes, so it is known by what it is built from.
        build = self.built.build
        files = fingerprint_of([build.onnx_file, *(file for row in build.calibration for file in row)], digest)
        settings = build.model_dump(exclude={'onnx_file', 'calibration'})
        return files and (files, settings, self.host_normalises, _packages_of(self._settings.rknn_python))

    def for_other_ranks(self) -> dict[str, Any]:
        return dict(build=self.built.build.model_dump(mode='json'), host_normalises=self.host_normalises)

    def not_checked(self) -> list[str]:
        sentences = ['A board. The simulator is not the chip.']
        if self.rebuilt:
            sentences.append('The saved .rknn file itself, which the simulator cannot load. A rebuild stood in for it.')
        return sentences

    def remarks(self, evidence: Evidence, judgement: Judgement, findings: Sequence[Finding]) -> Explanation:
        # Where mmdeploy's own code makes the feed and reads the outputs, the contract is news only if it is broken.
        breaks_contract = any(find_cause(finding.id).family == 'feed' for finding in findings)
        if breaks_contract or not evidence.task.has_ladder:
            return super().remarks(evidence, judgement, findings)
        return Explanation(unexplained=False)


def _part_to_search(evidence: Evidence, source: Side, search: Search) -> Evidence:
    """Return a random part that still fails. The worst samples would make any other build look better by chance."""
    # The verdict comes from a run without the accepted cause, so that run must cover every sample.
    if any(find_cause(cause_id).family not in ('imitated', 'export') for cause_id in search.accept):
        return evidence
    count = _SAMPLES_TO_SEARCH
    while count < len(evidence.samples):
        part = replace(evidence, samples=seeded_subset(evidence.samples, count))
        gap = part.judge(source.predictions, evidence.converted.predictions)
        if gap.fails and (count >= 4 * _SAMPLES_TO_SEARCH or not evidence.comparator.is_close_call(gap.summary)):
            return part
        count *= 2
    return evidence


def _packages_of(python: Path | None) -> list[str]:
    if python is None:
        return []
    return sorted(map(str, absolute(python).parent.parent.glob('lib/python*/site-packages/*-info')))
