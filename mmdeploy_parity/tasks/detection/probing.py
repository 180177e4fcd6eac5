"""What bears on a detector's verdict beside its boxes: other sizes, a batch, its masks and its checkpoint."""

from __future__ import annotations

from collections.abc import Callable

from mmdeploy.utils import is_dynamic_batch, is_dynamic_shape

from mmdeploy_parity.check.interfaces import Evidence, FailedProbe, Probing
from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.explain.case import DetectorCase
from mmdeploy_parity.explain.causes.graph import CheckpointMismatch
from mmdeploy_parity.explain.probes import have_one_shape, probe_batch, probe_sizes
from mmdeploy_parity.models.onnx import OnnxEngine
from mmdeploy_parity.results.explanation import Probe
from mmdeploy_parity.results.report import Limit
from mmdeploy_parity.store.cache import Receipt
from mmdeploy_parity.tasks.deployed import Subject

_OTHER_SIZES = 'Other input sizes: the images all give one.'
_BATCH = 'A batch of several images, which the model can take.'


class Prober:
    def __init__(
        self, subject: Subject, case: DetectorCase, evidence: Evidence[Detections], receipt: Callable[[str], Receipt]
    ):
        self._receipt = receipt
        self._subject = subject
        self._case = case
        self._samples = evidence.samples
        self._reference, self._converted = evidence.reference, evidence.converted.predictions
        # Probes are held to the fp32 rule that every box agrees. A share means nothing on two images.
        self._can_probe = evidence.converted.model.rounding == 'fp32' and case.engine is not None
        self._is_program = evidence.converted.model.processes_images
        self._probing = Probing()
        self._agrees = False

    def run(self, judgement: Judgement) -> Probing:
        self._agrees = judgement.passes
        if is_dynamic_shape(self._subject.deployment.deploy_cfg):
            self._attempt(self._probe_sizes, 'The probe of other sizes', _OTHER_SIZES)
        if not self._is_program and self._has_batch_axis():
            self._attempt(self._probe_batch, 'The probe of a batch', _BATCH)
        self._look_for_masks()
        if self._subject.model.lacks_weights:
            self._doubt_checkpoint()
        return self._probing

    def _attempt(self, probe: Callable[[], bool], work: str, otherwise: str) -> None:
        """Run a probe, which tells whether it has settled its question. If not, say that this is not checked."""
        probes, receipt = self._probing.probes, self._receipt(work)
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
        if not have_one_shape(self._case, self._samples):
            return True
        if not self._can_probe:
            return False
        if not self._agrees:
            reason = 'The images all have one size, and no other was tried. Run the check again with this tolerance.'
            self._probing.if_judged_again.append(Limit(verdict='inconclusive', reason=reason))
            return False
        found = probe_sizes(self._case, self._samples, self._reference)
        self._probing.probes.append(found.probe)
        if found.probe.verdict == 'fail':
            reason = (
                f'The test images agree, but all have one size, and {found.probe.name} do not. {found.probe.reason}'
            )
            limit = Limit(verdict='fail', reason=reason)
            self._probing.failed = FailedProbe(limit, found.crops, found.reference, found.converted)
            self._agrees = False
        return found.probe.verdict != 'inconclusive'

    def _has_batch_axis(self) -> bool:
        engine = self._case.engine
        if isinstance(engine, OnnxEngine):
            return bool(engine.inputs[0].shape) and not isinstance(engine.inputs[0].shape[0], int)
        return is_dynamic_batch(self._subject.deployment.deploy_cfg)

    def _probe_batch(self) -> bool:
        if not self._can_probe:
            return False
        probe, finding, crashes = probe_batch(self._case, self._samples, self._converted)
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

    def _look_for_masks(self) -> None:
        pairs = ((self._reference[sample.name], self._converted[sample.name]) for sample in self._samples)
        if not any(ours.masks and len(theirs) and not theirs.masks for ours, theirs in pairs):
            return
        if self._is_program:
            self._probing.not_checked.append('Masks: only boxes were compared.')
        else:
            self._subject.run.notice('The model predicts masks, but the export has none, so only boxes are compared.')
            self._probing.not_checked.append('Masks: the export has none.')

    def _doubt_checkpoint(self) -> None:
        """Agreeing with a reference whose own weights are partly untrained is no pass, unless the user says so."""
        cause, evidence = CheckpointMismatch(), str(self._subject.model.mismatch)
        accepted = cause.id in self._subject.settings.accept
        if self._agrees:
            self._probing.findings.append(
                cause.finding('accepted' if accepted else 'suspected', 'checkpoint', evidence=evidence)
            )
        if not accepted:
            lead = 'The two agree here, but neither' if self._agrees else 'Neither'
            self._probing.limits.append(
                Limit(verdict='inconclusive', reason=f'{lead} is the trained model. {evidence}')
            )
