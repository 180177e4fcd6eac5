"""An RKNN build that is alive in the simulator. Needs neither torch nor an OpenMMLab package."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, ModelResults, Runner, Task
from mmdeploy_parity.compare.comparator import Judgement, P
from mmdeploy_parity.compare.tensors import TensorComparator
from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.explain.explanation import Explanation, Search
from mmdeploy_parity.files import absolute
from mmdeploy_parity.graph.ranges import first_overflow
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import Attachment, Finding
from mmdeploy_parity.results.report import Limit, StageResult
from mmdeploy_parity.runtimes.onnxruntime import OnnxModel, fingerprint_of
from mmdeploy_parity.runtimes.rknn.calibrated import calibrating_samples
from mmdeploy_parity.runtimes.rknn.explain.calibration import calibration_warnings
from mmdeploy_parity.runtimes.rknn.explain.case import BuildCase, BuildChange
from mmdeploy_parity.runtimes.rknn.explain.contract import code_from_image_file, input_contract
from mmdeploy_parity.runtimes.rknn.explain.feed import feed_changes
from mmdeploy_parity.runtimes.rknn.explain.feed_reading import value_range
from mmdeploy_parity.runtimes.rknn.explain.normalisation import are_impossible_pixels, normalisation_fault
from mmdeploy_parity.runtimes.rknn.explain.search import explain_case, find_faulty_operators
from mmdeploy_parity.runtimes.rknn.explain.warnings import HARMLESS_FEED_ERROR, as_warnings
from mmdeploy_parity.runtimes.rknn.fp16_risks import subnormal_guard_notes
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.pools import oversized_pools
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import RUNTIME, Simulator
from mmdeploy_parity.runtimes.shapes import at_one_shape
from mmdeploy_parity.samples.names import Sample, seeded_subset
from mmdeploy_parity.settings import ParitySettings, Step, Tolerance
from mmdeploy_parity.store.spool import Mapped, Spool, SpoolByName

_SAMPLES_TO_SEARCH = 64
_SAMPLES_FOR_SIGNS = 32
_SAMPLES_FOR_A_CONTROL = 4
_REBUILT = 'The saved .rknn file itself, which the simulator cannot load. A rebuild stood in for it.'


@dataclass(frozen=True)
class Calling:
    """How a build is called. By default with the pixels that ``model_input`` leads to, or as the settings demand.

    Attributes:
        fed: Gives what the user's program passes to ``inference`` for a sample.
        host_may_normalise: Whether the user's program is known, so that it and not the settings may apply mean and std.
        doubts: What had to be assumed about the feed, and keeps the build from a pass.
        is_watched: Whether the build is a script's. With ``has_judged_feed`` that script's feed has a stage of its own.
    """

    fed: Callable[[Any], Arrays] | None = None
    host_may_normalise: bool = False
    doubts: Sequence[Limit] = ()
    is_watched: bool = False
    has_judged_feed: bool = False

    def right_feed(self, built: RknnModel, inputs: Arrays) -> Arrays:
        return built.right_feed(inputs) if self.host_may_normalise else built.pixel_feed(inputs)


class SimulatedModel(ConvertedModel):
    """A build with the user's own settings, called as those settings demand or as the user's program calls it.

    Args:
        source: The ONNX model that it is compared with.
    """

    made_by = 'onnx2rknn'

    def __init__(
        self,
        built: RknnModel,
        simulator: Simulator,
        files: Sequence[Path],
        source: ConvertedModel,
        settings: ParitySettings,
        calling: Calling,
    ):
        super().__init__(RUNTIME, built.precision, files, source)
        self.built = built
        self.simulator = simulator
        self._settings = settings
        self._calling = calling
        self._fed = calling.fed
        self._join = built.join
        # They spare the search for causes a second run of this build.
        self._outputs = SpoolByName()

    def right_feed(self, task: Task, sample: Sample) -> Arrays:
        """Return what ``inference`` is meant to be passed."""
        return self._calling.right_feed(self.built, task.feed(sample))

    def feed(self, task: Task, sample: Sample) -> Arrays:
        """Return what ``inference`` is passed."""
        return self._fed(sample) if self._fed else self.right_feed(task, sample)

    def open(self, task: Task[P]) -> Runner[P]:
        self._outputs = SpoolByName()  # Another stage may have other samples of the same names.

        def outputs(sample: Sample) -> Arrays:
            row = self.built.infer(self.simulator, self.feed(task, sample))
            if len(self._outputs) < _SAMPLES_TO_SEARCH:
                self._outputs[sample.name] = row
            return self._join(row)

        return Runner(
            lambda sample: task.decode(sample, outputs(sample)), outputs, cache_key=task.cache_keys.of_model(self)
        )

    def blank_result(self, stage_type: str, after: Step) -> StageResult:
        return super().blank_result(stage_type, after).model_copy(update={'fed_by_program': self._fed is not None})

    def calibrated_on(self, task: Task, samples: Sequence[Sample]) -> set[str]:
        return calibrating_samples(self.built, samples, lambda sample: self.right_feed(task, sample), task.picture)

    def not_checked(self) -> list[str]:
        is_watched = self._calling.is_watched
        bundle = 'tensors --bundle' if is_watched else '--bundle'
        sentences = [f'A board. The simulator is not the chip; {bundle} writes what it takes to check one.']
        sentences += [_REBUILT] * self.rebuilt
        if self._fed is None and not self._calling.has_judged_feed:
            way = 'Run the script that feeds it images in the same way' if is_watched else 'Give yours with --fed'
            sentences.append(f'What your program feeds: the feed was derived from the settings. {way}.')
        if assumed := self._assumed():
            way = 'with --model-input' if is_watched else 'as model_input in the settings'
            sentences.append(f"The model's {assumed} assumed. State its input {way}.")
        return sentences

    def why_no_repair(self, cause: Cause, task: Task) -> str | None:
        return None if self.has_build_repair(cause) or cause.family == 'feed' else cause.advice

    def has_build_repair(self, cause: Cause) -> bool:
        return bool(cause.build_repairs or (cause.family == 'operator' and oversized_pools(self.built.onnx)))

    def limits(self, evidence: Evidence) -> list[Limit]:
        """Return what keeps it from a pass, however well it agrees."""
        limits = list(self._calling.doubts)
        samples = evidence.samples[:_SAMPLES_FOR_SIGNS]
        for slot, port in enumerate(self.built.ports):
            if self._fed or not (port.is_image and (port.normalises or self.built.takes_pixels(slot))):
                continue
            if are_impossible_pixels(self.feed(evidence.task, sample)[slot] for sample in samples):
                fed = Mapped(partial(self.feed, evidence.task), samples)
                extremes = [np.array([row[slot].min(), row[slot].max()]) for row in fed]
                reason = (
                    f'The samples stand for pixels of {value_range(extremes)} in {port.name}, which no image has. '
                    'Correct the mean and std or the samples. If your program does feed such values, give --fed.'
                )
                limits.append(Limit(verdict='inconclusive', reason=reason))
        return limits

    def remarks(self, evidence: Evidence, judgement: Judgement, findings: Sequence[Finding]) -> Explanation:
        remarks = self._warnings(evidence, judgement, findings)
        remarks.attachments = self.contract(evidence.task, evidence.samples)
        if judgement.passes and not findings and self.precision == 'fp16' and self._settings.explain:
            remarks.notes += self._range_notes(evidence)
        return remarks

    def versions(self) -> dict[str, str]:
        return {'rknn-toolkit2': self.simulator.toolkit_version}

    def _range_notes(self, evidence: Evidence) -> list[str]:
        if self.built.build.quantises:
            return ['The build has 16-bit integers. It is held to the limits of fp16.']
        place = first_overflow(self.built.onnx, map(evidence.task.feed, evidence.samples[:_SAMPLES_FOR_A_CONTROL]))
        notes = subnormal_guard_notes(self.built.onnx)
        if place:
            notes.append(f'{place} exceeds 65504 in fp32. That did no harm in the simulator, but may on a board.')
        return notes

    def contract(self, task: Task, samples: Sequence[Sample]) -> list[Attachment]:
        """Return what to feed and the calling code. Where the settings are at fault, they are for the right ones."""
        inputs, fed = Mapped(task.feed, samples), Mapped(partial(self.feed, task), samples)
        fault = normalisation_fault(self.built.at(inputs[0]), inputs, fed)
        right = fault.corrected if fault else self.built
        contract, code = input_contract(right, inputs, takes_bgr=self._known_bgr(task))
        if fault:
            contract.text += f'\nThis holds once the settings are right. {fault.change.advice}'
        return [contract, code, *code_from_image_file(right, inputs, takes_bgr=self._known_bgr(task))]

    def at_one_shape(self, evidence: Evidence, source: ModelResults) -> Evidence:
        return at_one_shape(evidence, source) if len(self.built.shapes) > 1 else evidence

    def case(self, evidence: Evidence, source: ModelResults) -> BuildCase:
        """Return the build against its ONNX model, for explaining and repairing. The samples have one shape."""
        task, samples = evidence.task, evidence.samples
        inputs = Spool(map(task.feed, samples))
        fed = Spool(self.feed(task, sample) for sample in samples)
        is_known = all(name in self._outputs for name in evidence.names)
        outputs = Mapped(self._outputs.__getitem__, evidence.names) if is_known else None
        return replace(self._case(evidence, source.predictions, inputs, fed), outputs=outputs)

    def _case(
        self, evidence: Evidence, expected: Mapping[str, Any], inputs: Sequence[Arrays], fed: Sequence[Arrays]
    ) -> BuildCase:
        judge, task = evidence.judge_against(expected), evidence.task

        def judge_joined(outputs: Sequence[Arrays]) -> Judgement:
            return judge(Mapped(self._join, outputs))

        takes_bgr = task.takes_bgr if self._known_bgr(task) is None else self._known_bgr(task)
        model = self.built.at(inputs[0])
        return BuildCase(
            model,
            self.simulator,
            inputs,
            fed,
            judge_joined,
            takes_bgr,
            task.module_paths,
            task=evidence.comparator.kind,
        )

    def _glance(self, evidence: Evidence) -> BuildCase:
        """Return the case of the first samples that have one shape, which is enough to read signs from."""
        task, samples = evidence.task, evidence.samples
        if len(self.built.shapes) > 1:
            shapes = [array.shape for array in task.feed(samples[0])]
            samples = [sample for sample in samples if [array.shape for array in task.feed(sample)] == shapes]
        part = replace(evidence, samples=samples[:_SAMPLES_FOR_SIGNS])
        inputs, fed = Mapped(task.feed, part.samples), Mapped(partial(self.feed, task), part.samples)
        return self._case(part, evidence.reference, inputs, fed)

    def _warnings(self, evidence: Evidence, judgement: Judgement, findings: Sequence[Finding]) -> Explanation:
        """Name the known faults that the search for causes has not, as it runs only after a failure."""
        if not self._settings.explain:
            return Explanation(unexplained=False)
        case = self._glance(evidence)
        signs = [] if judgement.fails else self._signs_of_the_call(case)
        if case.model.build.quantises:
            signs += calibration_warnings(case, fails=judgement.fails)
        named = {finding.id for finding in findings}
        warnings = as_warnings([sign for sign in signs if sign.id not in named], self._settings.accept)
        for pool in oversized_pools(self.built.onnx):
            warnings.notes.append(
                f'Warning: toolkit 2.5.0 miscomputes {pool.description}, in fp16 too: it takes the maximum of the '
                'whole map. A row of smaller pools gives the right result, and --fix puts it into a build that fails.'
            )
        return warnings

    def _signs_of_the_call(self, case: BuildCase) -> list[BuildChange]:
        fault = normalisation_fault(case.model, case.inputs, case.fed)
        signs = [fault.change] if fault else []
        if self._fed:
            ports = (fault.corrected if fault else case.model).ports
            signs += feed_changes(ports, case.inputs, case.fed, slack=HARMLESS_FEED_ERROR)
        return signs

    def _known_bgr(self, task: Task) -> bool | None:
        """Return whether the model takes BGR, if that is stated and not just assumed."""
        return self.built.build.model_input.takes_bgr

    def _assumed(self) -> str:
        stated = self.built.build.model_input
        images = [port for port in self.built.ports if port.is_image]
        facts = {'mean': stated.mean, 'std': stated.std, 'colour order': stated.channel_order}
        names = [name for name, value in facts.items() if images and value is None]
        if len(names) < 2:
            return f'{names[0]} was' if names else ''
        return f'{", ".join(names[:-1])} and {names[-1]} were'

    def seek_hidden_faults(self, evidence: Evidence, source: ModelResults, search: Search) -> None:
        """A faulty operator is as wrong in an fp16 build, and a trace tells it from rounding."""
        if self.built.is_prequantised or evidence.comparator.kind != TensorComparator.kind:
            return
        comparator = copy(evidence.comparator)
        strict = None if self.built.build.quantises else Tolerance(undecided_factor=1)
        comparator.criteria = replace(comparator.criteria, tolerance=Tolerance.for_precision('fp16', strict))
        samples = self.at_one_shape(evidence, source).samples[:_SAMPLES_FOR_A_CONTROL]
        control = replace(evidence, comparator=comparator, samples=samples)
        find_faulty_operators(self.case(control, source), search, self._settings.rknn_python)

    def explain(self, evidence: Evidence, source: ModelResults, search: Search) -> None:
        """Find the causes, in a worker of its own: the build that ships stays alive."""
        explanation = search.explanation
        search.progress.plan('any experiment in the simulator')
        search.progress.check_time()
        if evidence.judge(source.predictions, source.predictions).summary.non_finite_samples:
            explanation.notes.append('No cause was sought, since the ONNX model itself gives NaN or infinity.')
            return
        part = _part_to_search(self.at_one_shape(evidence, source), source, search)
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
        super().__init__(RknnModel(simulator.build), simulator, files, source, settings, Calling())
        self.rebuilt = rebuilt
        self.host_normalises = host_normalises

    def right_feed(self, task: Task, sample: Sample) -> Arrays:
        arrays = task.feed(sample) if self.host_normalises else task.raw_feed(sample)
        for port, array in zip(self.built.ports, arrays):
            # The runtime counts only the values, and would take a portrait input for a landscape one.
            if array.shape[1:] not in [shape[1:] for shape in (port.shape, *port.shapes)]:
                raise RunnerError(f'The RKNN model takes the shape {port.shape}, and this input has {array.shape}.')
        return [port.feed(np.asarray(array)) for port, array in zip(self.built.ports, arrays)]

    def fingerprint(self, digest: Callable[[Path], str]) -> object | None:
        # Two exports of one build differ in their bytes, so it is known by what it is built from.
        build = self.built.build
        files = fingerprint_of([build.onnx_file, *(file for row in build.calibration for file in row)], digest)
        settings = build.model_dump(exclude={'onnx_file', 'calibration'})
        return files and (files, settings, self.host_normalises, _packages_of(self._settings.rknn_python))

    def why_no_repair(self, cause: Cause, task: Task) -> str | None:
        return task.why_no_repair(cause) if cause.family == 'feed' else super().why_no_repair(cause, task)

    def for_other_ranks(self) -> dict[str, Any]:
        return dict(build=self.built.build.model_dump(mode='json'), host_normalises=self.host_normalises)

    def not_checked(self) -> list[str]:
        return ['A board. The simulator is not the chip.', *[_REBUILT] * self.rebuilt]

    def remarks(self, evidence: Evidence, judgement: Judgement, findings: Sequence[Finding]) -> Explanation:
        # Where mmdeploy's own code makes the feed and reads the outputs, the contract is news only if it is broken.
        breaks_contract = any(find_cause(finding.id).family == 'feed' for finding in findings)
        if breaks_contract or not evidence.task.has_ladder:
            return super().remarks(evidence, judgement, findings)
        return self._warnings(evidence, judgement, findings)

    def limits(self, evidence: Evidence) -> list[Limit]:
        return []

    def _known_bgr(self, task: Task) -> bool | None:
        return task.takes_bgr


def _part_to_search(evidence: Evidence, source: ModelResults, search: Search) -> Evidence:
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
