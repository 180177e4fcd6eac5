"""What bears on a verdict beside the samples' own results, for any task in mmdeploy's wrapper: sizes and batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmdeploy.utils import is_dynamic_batch, is_dynamic_shape

from mmdeploy_parity.check.interfaces import Evidence, FailedProbe, Probing
from mmdeploy_parity.compare.comparator import Comparator, Judgement
from mmdeploy_parity.explain.probes import ProbeCase, crops_of, have_one_shape, probe_batch, run_each
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.results.explanation import Probe
from mmdeploy_parity.results.report import Limit
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.tasks.wrapper import WrapperTask

_OTHER_SIZES = 'Other input sizes: the images all give one.'
_BATCH = 'A batch of several images, which the model can take.'


class Prober:
    """Runs the probes of one stage. A subclass says which images make the best ones.

    Attributes:
        has_one_size: Whether the pipeline gives every image the same size, so that no other can reach the model.
        picks_peaks: Whether rounding in the raw outputs can move a result far.
    """

    has_one_size = False
    picks_peaks = False

    def __init__(self, task: WrapperTask, evidence: Evidence):
        self._task, self._subject, self._evidence = task, task.subject, evidence
        self._is_program = evidence.converted.model.processes_images
        self._probing = Probing()
        self._agrees = False

    def run(self, judgement: Judgement) -> Probing:
        self._agrees = judgement.passes
        if is_dynamic_shape(self._subject.deployment.deploy_cfg) and not self.has_one_size:
            self._attempt(self._probe_sizes, 'The probe of other sizes', _OTHER_SIZES)
        if not self._is_program and self._takes_batches():
            self._attempt(self._probe_batch, 'The probe of a batch', _BATCH)
        return self._probing

    def _busyness(self, sample: ImageSample) -> float:
        return 0

    def _contrast(self, sample: ImageSample) -> float:
        return 0

    def _usable(self) -> Sequence[ImageSample]:
        return self._evidence.samples

    def _exact_comparator(self) -> Comparator:
        return self._evidence.comparator

    def _case(self) -> ProbeCase | None:
        """Probes are held to the fp32 rule that every result agrees. A share means nothing on two images."""
        evidence, task, converted = self._evidence, self._task, self._evidence.converted
        if converted.model.rounding != 'fp32' or converted.runner.engine is None or not self._usable():
            return None
        return ProbeCase(
            samples=self._usable(),
            converted=converted.predictions,
            feed=task.feed,
            engine=converted.runner.engine,
            decode=task.decode,
            comparator=evidence.comparator,
            exact=self._exact_comparator(),
            accept=self._subject.settings.accept,
            busyness=self._busyness,
            contrast=self._contrast,
            picks_peaks=self.picks_peaks,
        )

    def _attempt(self, probe: Callable[[], bool], work: str, otherwise: str) -> None:
        """Run a probe, which tells whether it has settled its question. If not, say that this is not checked."""
        probes, receipt = self._probing.probes, self._task.receipt(self._evidence, work)
        if self._agrees and (passed := receipt.read()):
            probes.append(Probe.model_validate_json(passed))
            return
        earlier = len(probes)
        with self._subject.run.guarding(work, self._probing.notes):
            if probe():
                if [one.verdict for one in probes[earlier:]] == ['pass']:
                    receipt.write(probes[-1].model_dump_json())
                return
        self._probing.not_checked.append(otherwise)

    def _probe_sizes(self) -> bool:
        if not have_one_shape(self._task.feed, self._evidence.samples, self._subject.export_image):
            return True
        case = self._case()
        if case is None:
            return False
        if not self._agrees:
            reason = 'The images all have one size, and no other was tried. Run the check again with this tolerance.'
            self._probing.if_judged_again.append(Limit(verdict='inconclusive', reason=reason))
            return False
        crops = crops_of(case.busiest, Path(self._task.scratch.name))
        crops = [crop for crop in crops if self._is_within_profile(case.feed(crop)[0].shape)]
        return bool(crops) and self._compare_on(case, crops)

    def _compare_on(self, case: ProbeCase, crops: Sequence[ImageSample]) -> bool:
        evidence, reference = self._evidence, self._task.reference()
        ours = {crop.name: reference.run(crop) for crop in crops}
        theirs, error = run_each(case, crops)
        converted = replace(evidence.converted, predictions=theirs)
        ours.update(self._task.settle_ties(replace(evidence, samples=crops, reference=ours, converted=converted))[0])
        probe = case.judge(f'other sizes of {case.busiest.name}', ours, theirs, error)
        self._probing.probes.append(probe)
        if probe.verdict == 'fail':
            reason = f'The test images agree, but all have one size, and {probe.name} do not. {probe.reason}'
            self._probing.failed = FailedProbe(Limit(verdict='fail', reason=reason), crops, ours, theirs)
            self._agrees = False
        return probe.verdict != 'inconclusive'

    def _takes_batches(self) -> bool:
        if any(profile['max_shape'][0] < 2 for profile in self._profiles()):
            return False
        engine = self._evidence.converted.runner.engine
        if isinstance(engine, OnnxEngine):
            return bool(engine.inputs[0].shape) and not isinstance(engine.inputs[0].shape[0], int)
        return is_dynamic_batch(self._subject.deployment.deploy_cfg)

    def _is_within_profile(self, shape: Sequence[int]) -> bool:
        bounds = (zip(one.get('min_shape', shape)[1:], shape[1:], one['max_shape'][1:]) for one in self._profiles())
        return all(low <= length <= high for axes in bounds for low, length, high in axes)

    def _profiles(self) -> list[Any]:
        """Return the bounds on the input's shape with which a backend such as TensorRT builds the model that ships."""
        models = self._subject.deployment.deploy_cfg.backend_config.get('model_inputs') or []
        shapes = [model.get('input_shapes') for model in models[:1]]
        profiles = [next(iter(named.values())) for named in shapes if named and isinstance(named, dict)]
        return [profile for profile in profiles if isinstance(profile, dict) and 'max_shape' in profile]

    def _probe_batch(self) -> bool:
        case = self._case()
        if case is None:
            return False
        probe, finding, crashes = probe_batch(case)
        self._probing.probes.append(probe)
        if finding is None:
            return probe.verdict != 'inconclusive'
        self._probing.findings.append(finding)
        if finding.status == 'accepted':
            return True
        if self._agrees:
            lead = f'Single images agree, but a batch of two {"crashes" if crashes else "does not"}.'
        else:
            lead = f'The probe of {probe.name} {"crashes" if crashes else "fails"}.'
        self._probing.limits.append(Limit(verdict='fail', reason=f'{lead} {probe.reason}'))
        self._agrees = False
        return True
