"""A detector in mmdeploy's C++ SDK, which does its own pre- and post-processing."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, ModelResults, Runner, Task
from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import RunnerError, UnwritableError
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.causes.programs import SdkMaskRace
from mmdeploy_parity.explain.explanation import Explanation, Search
from mmdeploy_parity.explain.status import Contrast, tested_finding
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.programs import process
from mmdeploy_parity.programs.explain.case import ProgramCase
from mmdeploy_parity.programs.explain.faults import POST_PROCESSING
from mmdeploy_parity.programs.model import ProgramModel
from mmdeploy_parity.programs.program import CorrectPrograms
from mmdeploy_parity.programs.sdk import sdk_files
from mmdeploy_parity.programs.sdk.faults import MaskCase, explain_sdk, sdk_faults
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.samples.images import ImageSample

RUNTIME = 'mmdeploy-sdk'
ENTRY = process.Entry(Path(__file__).with_name('sdk_call.py'), 'detect')
OTHER_BUILDS = 'Any other build of the SDK than the installed mmdeploy-runtime, and any other device than the CPU.'

_CALLS = 2
_CALLS_WITH_MASKS = 4
_CALLS_FOR_A_SOUND_RESULT = 30


class SdkModel(ProgramModel):
    """Each image is run several times. Where the results differ, the verdict gets the one that is furthest off."""

    def __init__(
        self,
        worker: process.ProgramProcess,
        folder: Path,
        source: ConvertedModel,
        deployment: Deployment,
        programs: Callable[[], CorrectPrograms],
    ):
        super().__init__(RUNTIME, source, programs)
        self.deployment = deployment
        self._worker = worker
        self._folder = folder
        self._last_task = sdk_files.last_task(sdk_files.read_pipeline(folder))
        self._has_masks = self._last_task['component'] == 'ResizeInstanceMask'
        self._calls = _CALLS_WITH_MASKS if self._has_masks else _CALLS
        self._unsteady: set[str] = set()

    def open(self, task: Task) -> Runner:
        wrapped = functools.cache(lambda: (self.source or self).open(task))

        def run(sample: ImageSample) -> Detections:
            try:
                results = [self._call(sample, self._folder) for _ in range(self._calls)]
            except RunnerError:
                self.failed.add(sample.name)
                raise
            if all(_same_boxes(results[0], other) for other in results):
                return results[0]
            self._unsteady.add(sample.name)
            expected = wrapped().run(sample)
            return max(results, key=lambda found: len(np.setxor1d(found.scores.round(3), expected.scores.round(3))))

        return Runner(run)

    def why_no_repair(self, cause: Cause, task: Task) -> str | None:
        return task.why_no_repair(cause)

    def not_checked(self) -> list[str]:
        sentences = [OTHER_BUILDS]
        if self._has_masks:
            sentences.append(f'A race that {self._calls} calls an image did not meet: a busier machine can show one.')
        return sentences

    def remarks(self, evidence: Evidence, judgement: Judgement, findings: Sequence[Finding]) -> Explanation:
        note = f'The results changed from call to call on {plural(len(self._unsteady), "image")}. The worst was judged.'
        return Explanation(notes=[note] if self._unsteady else [], unexplained=False)

    def explain(self, evidence: Evidence, source: ModelResults, search: Search) -> None:
        explanation, case = search.explanation, self.open_case(evidence, source, search)
        if case is None:
            return
        search.progress.plan("the SDK's causes")
        sound = self._without_the_race(case, search) if self._has_masks else {}
        try:
            programs = self.correct_programs(case, evidence)
        except UnwritableError as error:
            explanation.notes.append(f'The SDK cannot be imitated, since NumPy code is lacking for {error}.')
            return
        pastes_masks = self._has_masks and 'rcnn' in self._last_task.get('params', ())
        if pastes_masks:
            case = MaskCase(case.samples, case.target, case.engine, case.comparator, case.progress, {}, case.accept)
            case.mask_threshold = self._last_task['params'].get('mask_thr_binary', 0.5)
        aimed = copy.copy(case)
        aimed.target = {**case.target, **sound}
        faults = sdk_faults(programs.deployed, self.deployment, pastes_masks=pastes_masks)
        rights = programs.with_each_reading([programs.deployed])
        diagnosis = explain_sdk(aimed, rights, faults, source.predictions, explanation)
        if diagnosis is None:
            return
        if self._has_masks and not pastes_masks:
            explanation.notes.append("Only the SDK's boxes were imitated, so its masks are unexplained.")
            explanation.unexplained = True
            return
        self.apply_accepted(case, diagnosis, evidence, source, search)
        if explanation.accepted_converted and SdkMaskRace.id not in search.accept:
            raced = {name: case.target[name] for name in sound}
            explanation.accepted_converted = {**explanation.accepted_converted, **raced}

    def _call(self, sample: ImageSample, folder: Path) -> Detections:
        return self._worker.call(sample.path, str(folder), masks=True).detections

    def _without_the_race(self, case: ProgramCase, search: Search) -> Mapping[str, Detections]:
        """Prove the race if it has struck. Return, for the samples that it spoilt, the result of a sound call."""
        boxes_only = sdk_files.copy_without_masks(self._folder, search.scratch / 'boxes')
        steady, sound = {}, {}
        for sample in search.progress.track(case.samples, 'Running the SDK without its masks'):
            steady[sample.name] = self._call(sample, boxes_only)
            if _same_boxes(steady[sample.name], case.target[sample.name]):
                continue
            calls = (self._call(sample, self._folder) for _ in range(_CALLS_FOR_A_SOUND_RESULT))
            found = next((one for one in calls if _same_boxes(one, steady[sample.name])), None)
            if found is not None:
                sound[sample.name] = found
        spoilt = [sample for sample in case.samples if sample.name in sound]
        again = {sample.name: self._call(sample, boxes_only) for sample in spoilt}
        with_race = case.comparator.judge(list(sound), steady, case.target)
        if with_race.fails and all(_same_boxes(again[name], steady[name]) for name in again):
            method = 'The same images ran with ResizeBBox, which waits for the outputs, for ResizeInstanceMask.'
            contrast = Contrast(method, with_race, case.comparator.judge_experiment(list(sound), steady, again))
            evidence = (
                f'It spoilt a call on {len(sound)} of {plural(len(case.samples), "image")}. Other calls were sound.'
            )
            finding = tested_finding(SdkMaskRace(), POST_PROCESSING, contrast, evidence=evidence, accept=search.accept)
            search.explanation.findings.append(finding)
        return sound


def _same_boxes(first: Detections, second: Detections) -> bool:
    if len(first) != len(second) or not np.array_equal(first.labels, second.labels):
        return False
    return np.allclose(first.boxes, second.boxes, 0, 1e-2) and np.allclose(first.scores, second.scores, 0, 1e-4)
