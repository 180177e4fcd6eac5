"""Run both detectors on every sample, and draw a verdict from their outputs."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from mmdeploy_parity.compare.detections import judge, summarise_and_rank
from mmdeploy_parity.errors import InputError, RunnerError
from mmdeploy_parity.explain.case import DetectorCase, Outputs
from mmdeploy_parity.explain.experiments import Experiments, FeatureCache, Hypothesis
from mmdeploy_parity.report.accuracy_wording import summary_notes
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.detections import DetectionSummary, SampleResult
from mmdeploy_parity.results.report import Limit, StageResult, StoredOutputs
from mmdeploy_parity.runners.host import DeployedDetector, MalformedOutputError
from mmdeploy_parity.runners.onnx import OnnxEngine
from mmdeploy_parity.runners.rounding import rounding_variants
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.stages.base import ConvertedModel
from mmdeploy_parity.stages.calibration import calibrating_samples
from mmdeploy_parity.stages.inference import CONVERTED, PYTORCH, REFERENCE, infer
from mmdeploy_parity.stages.job import Job
from mmdeploy_parity.store.folder import WORST_SAMPLES, thumbnail_key

ONNX = 'torch2onnx'
_ALL_CALIBRATED = 'Every test image also calibrated the model, so agreement proves nothing. Test on others.'


class Measurement:
    """One converted model beside the reference.

    Attributes:
        rung: The name under which the converted model's outputs are stored.
        samples: The samples that the verdict rests on.
    """

    def __init__(self, job: Job, model: ConvertedModel, rung: str, case: DetectorCase):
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
        wanted = [REFERENCE, PYTORCH] if job.annotations and case.accepted else [REFERENCE]
        sides = [side for side in wanted if any(sample.name not in job.outputs(side) for sample in job.samples)]
        sides.append(CONVERTED)
        if job.ranks:
            inferred = job.ranks.infer(job, self.model, case, sides)
        else:
            inferred = infer(job, self.model, case, job.samples, sides)
        job.skip_all(inferred.unreadable)
        job.outputs(self.rung).clear()
        for side in sides:
            outputs = job.outputs(self.rung if side == CONVERTED else side)
            for sample in job.samples:
                outputs.setdefault(sample.name, inferred.outputs[side][sample.name])
        reference, converted = job.outputs(REFERENCE), job.outputs(self.rung)
        if job.annotations and not job.outputs(PYTORCH):
            job.outputs(PYTORCH).update(reference)
        print(f'Results taken from the cache: {inferred.reused}', flush=True)
        if any(reference[name].masks and len(found) and not found.masks for name, found in converted.items()):
            job.run.notice('The model predicts masks, but the export has none, so only boxes are compared.')
        errors = (inferred.errors[sample.name] for sample in job.samples if sample.name in inferred.errors)
        self._errors = [(MalformedOutputError if malformed else RunnerError)(text) for text, malformed in errors]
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
            result.limits.append(Limit(verdict='fail', reason=result.reason))
        if self._all_calibrated:
            result.limits.append(Limit(verdict='inconclusive', reason=_ALL_CALIBRATED))
        job.store_samples()
        result.causes = [cause.finding('accepted', str(cause.locate(case.export))) for cause in case.accepted]
        result.tolerance = case.criteria.tolerance
        result.score_threshold = case.criteria.score_threshold
        result.selection_rules = case.criteria.rules
        result.outputs = StoredOutputs(
            reference=job.store(REFERENCE), converted=job.store(self.rung), samples=job.samples_file
        )
        if self.onnx_case:
            result.versus_onnx = case.gap(self.outputs(ONNX), self.outputs(self.rung))

    def rejudge(self, result: StageResult, reference: Outputs, converted: Outputs) -> None:
        """Base the verdict on these outputs."""
        summary, ranked = summarise_and_rank(self.samples, reference, converted, self.case.criteria)
        result.summary = summary
        result.verdict, result.reason = judge(summary, self.case.criteria)
        if result.verdict == 'pass' and self._all_calibrated:
            result.verdict = 'inconclusive'
            result.reason = _ALL_CALIBRATED
        judged = set(self.samples)
        result.left_out = [sample.name for sample in self.job.samples if sample not in judged]
        result.notes = self._notes(summary, len(result.left_out))
        self.show_worst(result, reference, converted, ranked)

    def store_reconciled(self, result: StageResult, reference: Outputs, converted: Outputs) -> None:
        """Store the outputs that the verdict now rests on, beside those that were measured first."""
        rungs = f'{self.rung}_accepted_reference', f'{self.rung}_accepted'
        for rung, outputs in zip(rungs, (reference, converted)):
            self.job.outputs(rung).update({sample.name: outputs[sample] for sample in self.samples})
        files = list(map(self.job.store, rungs))
        result.outputs = StoredOutputs(reference=files[0], converted=files[1], samples=self.job.samples_file)

    def show_worst(
        self, result: StageResult, reference: Outputs, converted: Outputs, ranked: list[ImageSample]
    ) -> None:
        """Put the last of ``ranked`` into the report, with their pictures."""
        result.worst_samples = []
        for sample in ranked[::-1][:WORST_SAMPLES]:
            pixels = sample.read()
            result.worst_samples.append(
                SampleResult(
                    name=sample.name,
                    width=pixels.shape[1],
                    height=pixels.shape[0],
                    thumbnail=self.job.run.folder.save_thumbnail(thumbnail_key(sample.name), pixels),
                    boxes=self.case.compare(reference[sample], converted[sample]).box_results(),
                )
            )

    @cached_property
    def onnx_case(self) -> DetectorCase | None:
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
        notes = summary_notes(summary, self.case.criteria.score_threshold, left_out)
        if self._settled:
            images = plural(self._settled, 'image')
            notes.append(f'Proposals tie in {images}. PyTorch was run with each tie decided as in the converted model.')
        return notes
