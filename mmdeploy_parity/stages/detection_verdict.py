"""Run both detectors on every sample, and draw a verdict from their outputs."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from mmdeploy_parity.compare.verdict import judge, summarise
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.errors import InputError, RunnerError, ToolkitError
from mmdeploy_parity.explain.case import Case, Outputs
from mmdeploy_parity.explain.experiments import Experiments, FeatureCache, Hypothesis
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.detections import DetectionSummary, SampleResult
from mmdeploy_parity.results.report import StageResult, StoredOutputs
from mmdeploy_parity.runners.host import DeployedDetector, MalformedOutputError
from mmdeploy_parity.runners.onnx import OnnxEngine
from mmdeploy_parity.runners.rounding import rounding_variants
from mmdeploy_parity.samples.images import ImageSample, UnreadableImageError
from mmdeploy_parity.stages.base import ConvertedModel
from mmdeploy_parity.stages.calibration import calibrating_samples
from mmdeploy_parity.stages.job import Job

WORST_SAMPLES = 8
REFERENCE = 'reference'
ONNX = 'torch2onnx'


class Measurement:
    """One converted model beside the reference.

    Attributes:
        rung: The name under which the converted model's outputs are stored.
        samples: The samples that the verdict rests on.
    """

    def __init__(self, job: Job, model: ConvertedModel, rung: str, case: Case):
        self.job = job
        self.model = model
        self.rung = rung
        self.case = case
        self.samples: list[ImageSample] = []
        self._all_calibrated = False
        self._settled = 0
        self._errors: list[RunnerError] = []

    def outputs(self, rung: str) -> Outputs:
        stored = self.job.outputs(rung)
        return {sample: stored[sample.name] for sample in self.samples}

    def take(self) -> None:
        job, case = self.job, self.case
        imitations = case.accepted_imitations
        reference, converted = job.outputs(REFERENCE), job.outputs(self.rung)
        converted.clear()
        for sample in job.run.terminal.track(job.samples, f'Comparing PyTorch with {self.model.runtime}'):
            try:
                if sample.name not in reference:
                    reference[sample.name] = job.reference.run(sample, imitations)
                converted[sample.name] = self._run_converted(sample)
            except UnreadableImageError as error:
                job.skip(sample, error)
                continue
            if reference[sample.name].masks and len(converted[sample.name]) and not converted[sample.name].masks:
                job.run.notice('The model predicts masks, but the export has none, so only boxes are compared.')
        if len(self._errors) == len(job.samples) and not self._runs_at_all():
            raise self._errors[0]
        simulator = self.model.simulator
        calibrating = set(calibrating_samples(simulator.build, job.samples, case.detector.feed) if simulator else ())
        self._all_calibrated = len(calibrating) == len(job.samples)
        self.samples = [sample for sample in job.samples if self._all_calibrated or sample not in calibrating]
        if self.model.precision == 'fp32':
            self._settle_proposal_ties()

    def _settle_proposal_ties(self) -> None:
        """Where a tie among proposals is all that separates the two models, let PyTorch decide it the other way."""
        if not rounding_variants(self.case.reference.model):
            return
        reference, converted = self.outputs(REFERENCE), self.outputs(self.rung)
        experiments = Experiments(self.case, self.case.accepted_imitations, reference, converted, FeatureCache())
        for sample in self.samples:
            # Once one image truly differs the verdict is decided, and each further one would cost ten runs.
            if not experiments.agrees_after_rounding(sample, Hypothesis()):
                break
            settled = experiments.output(sample, Hypothesis())
            self._settled += settled is not reference[sample]
            self.job.outputs(REFERENCE)[sample.name] = settled

    def _run_converted(self, sample: ImageSample) -> Detections:
        try:
            return self.case.detector.run(sample, self.case.engine)
        except ToolkitError:
            raise
        except RunnerError as error:
            # A model that runs on some inputs and not on others is wrong, which is more than a crash would say.
            self._errors.append(error)
            return Detections()

    def _runs_at_all(self) -> bool:
        if isinstance(self._errors[0], MalformedOutputError):
            return True
        with suppress(RunnerError):
            if self.job.export_image:
                self.case.detector.run(self.job.export_image, self.case.engine)
                return True
        return False

    def judge(self, result: StageResult) -> None:
        """Fill in the verdict and all that it rests on."""
        job, case = self.job, self.case
        self.rejudge(result, self.outputs(REFERENCE), self.outputs(self.rung))
        if self._errors:
            result.verdict = 'fail'
            result.reason = f'No result for {len(self._errors)} of {len(job.samples)} images. {self._errors[0]}'
        result.causes = [cause.finding('accepted', str(cause.locate(case.export))) for cause in case.accepted]
        result.tolerance = case.criteria.tolerance
        result.score_threshold = case.criteria.score_threshold
        result.selection_rules = case.criteria.rules
        result.outputs = StoredOutputs(reference=job.store(REFERENCE), converted=job.store(self.rung))
        if self.onnx_case:
            result.versus_onnx = case.gap(self.outputs(ONNX), self.outputs(self.rung))

    def rejudge(self, result: StageResult, reference: Outputs, converted: Outputs) -> None:
        """Base the verdict on these outputs."""
        comparisons = {sample: self.case.compare(reference[sample], converted[sample]) for sample in self.samples}
        result.summary = summary = summarise(comparisons.values(), self.case.criteria)
        result.verdict, result.reason = judge(summary, self.case.criteria)
        if result.verdict == 'pass' and self._all_calibrated:
            result.verdict = 'inconclusive'
            result.reason = 'Every test image also calibrated the model, so agreement proves nothing. Test on others.'
        result.left_out = [sample.name for sample in self.job.samples if sample not in comparisons]
        result.notes = self._notes(summary, len(result.left_out))
        self.show_worst(result, reference, converted, sorted(comparisons, key=lambda s: comparisons[s].severity))

    def store_reconciled(self, result: StageResult, reference: Outputs, converted: Outputs) -> None:
        """Store the outputs that the verdict now rests on, beside those that were measured first."""
        rungs = f'{self.rung}_accepted_reference', f'{self.rung}_accepted'
        for rung, outputs in zip(rungs, (reference, converted)):
            self.job.outputs(rung).update({sample.name: outputs[sample] for sample in self.samples})
        result.outputs = StoredOutputs(reference=self.job.store(rungs[0]), converted=self.job.store(rungs[1]))

    def show_worst(
        self, result: StageResult, reference: Outputs, converted: Outputs, ranked: list[ImageSample]
    ) -> None:
        """Put the last of ``ranked`` into the report, with their pictures."""
        result.worst_samples = []
        for sample in ranked[::-1][:WORST_SAMPLES]:
            pixels = sample.read()
            key = hashlib.sha256(sample.name.encode()).hexdigest()[:16]
            result.worst_samples.append(
                SampleResult(
                    name=sample.name,
                    width=pixels.shape[1],
                    height=pixels.shape[0],
                    thumbnail=self.job.run.folder.save_thumbnail(key, pixels),
                    boxes=self.case.compare(reference[sample], converted[sample]).box_results(),
                )
            )

    @cached_property
    def onnx_case(self) -> Case | None:
        """The ONNX model that a backend's model was made from, with its outputs measured. None if it cannot run."""
        job, onnx_file = self.job, self.model.onnx_file
        if onnx_file is None or self.model.is_onnx_export:
            return None
        outputs = job.outputs(ONNX)
        remaining = [sample for sample in self.samples if sample.name not in outputs]
        try:
            detector = DeployedDetector(job.deployment, job.pipelines)
            engine = OnnxEngine(onnx_file, detector.host.onnx_output_names)
            for sample in job.run.terminal.track(remaining, 'Running the ONNX model') if remaining else ():
                outputs[sample.name] = detector.run(sample, engine)
        except (InputError, RunnerError) as error:  # A graph for another backend can hold its own operators.
            job.run.notice(f'There is no comparison with the ONNX model. {error}')
            return None
        job.store(ONNX)
        return replace(self.case, detector=detector, engine=engine, onnx_file=onnx_file)

    def _notes(self, summary: DetectionSummary, left_out: int) -> list[str]:
        notes = []
        if summary.too_close_to_call:
            notes.append('The share is too close to call: its 95% interval includes the limit. Test on more images.')
        if self._settled:
            images = plural(self._settled, 'image')
            notes.append(f'Proposals tie in {images}. PyTorch was run with each tie decided as in the converted model.')
        if left_out:
            notes.append(f'Left out, since the model was calibrated on them: {plural(left_out, "image")}.')
        if summary.differences_below_threshold:
            notes.append(
                f'Differences below score {self.case.criteria.score_threshold:g}: '
                f'{summary.differences_below_threshold}. They take no part in the verdict, but can move mAP.'
            )
        return notes
