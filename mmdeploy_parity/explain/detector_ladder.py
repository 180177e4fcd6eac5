"""Say which step between PyTorch and a converted detector brings the gap, whether or not its cause is known."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mmdeploy_parity.detections import Detections
from mmdeploy_parity.explain.case import DetectorCase, Outputs
from mmdeploy_parity.explain.causes.detector import DetectorCause
from mmdeploy_parity.explain.causes.imitated import LadderStepName
from mmdeploy_parity.explain.ladder import Ladder
from mmdeploy_parity.explain.trace.tracer import Forward
from mmdeploy_parity.explain.trials import Samples
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.results.explanation import LadderStep
from mmdeploy_parity.samples.images import ImageSample

_METADATA = ('img_shape', 'pad_shape', 'scale_factor', 'pad_param', 'border')


class DetectorLadder(Ladder[Detections]):
    """A detector's ladder, on a few samples."""

    def __init__(self, case: DetectorCase, samples: Samples, baseline: Outputs, converted: Outputs):
        super().__init__(case.export, case.detector, case.decode, case.comparator, case.progress)
        self._case, self._baseline = case, baseline
        self.samples, self.converted = samples, converted

    def calls(self, samples: Samples) -> list[tuple[Forward, Arrays]]:
        """Prepare all the inputs at once, so that the rewriters, which change torch itself, cannot touch them."""
        return list(super().calls(samples))

    @cached_property
    def rewritten_outputs(self) -> Outputs:
        return self.expected(self.samples)

    def blame_rewriters(self, known: Outputs) -> list[str]:
        """Name the rewriters that change the result. Where two replace one function, the other takes over in a trial.

        Args:
            known: What the rewritten model would find if only the known causes were at work.
        """
        called = self.called_rewriters(self.samples[0])
        # Stock rewriters have been read beside their originals, and the others have not.
        foreign = [rewriter for rewriter in called if not rewriter.is_stock]
        changing, untestable = self.try_without_each(foreign, self.samples)
        if changing:
            return changing
        if foreign and self.judge(known, self.without(foreign, self.samples) or self.rewritten_outputs).passes:
            return list(map(str, foreign))
        # The rewriters of torch's own functions only make them traceable.
        stock = [rewriter for rewriter in called if rewriter.is_stock and rewriter.target.startswith(('mmdet', 'mmcv'))]
        # Some return another structure than their originals, so the model cannot run without them.
        changing, structural = self.try_without_each(stock, self.samples)
        return changing or untestable or structural

    def on_deployed_input(self, causes: Sequence[DetectorCause] = ()) -> Outputs:
        """Run the reference on the converted model's input, imitating the accepted causes and ``causes``."""
        case = self._case
        ordered = sorted([*case.accepted, *causes], key=lambda cause: cause.nesting)
        imitations = [cause.imitate(case.export) for cause in ordered]
        imitations.append(Imitation('deployed input', edit_steps=lambda _: case.detector.steps))
        return case.run_reference(self.samples, imitations)

    def steps(self, causes: Sequence[DetectorCause]) -> dict[LadderStepName, LadderStep]:
        """Measure each step. ``causes`` are the proven ones, which name their own places."""
        case = self._case
        same_input = case.detector.steps == case.reference.steps(case.accepted_imitations)
        deployed = self._baseline if same_input else self.on_deployed_input()
        # A known fault of the host's is taken out of the rewriters' step. An unknown one shows in the boxes.
        on_host = [cause for cause in causes if cause.step == 'host post-processing']
        if on_host:
            hosted = self.on_deployed_input(on_host)
            host, rewriters = (deployed, hosted), (hosted, self.rewritten_outputs)
        else:
            plain = {sample.name: self._decode_plainly(sample) for sample in self.samples}
            host, rewriters = (plain, self.rewritten_outputs), (deployed, plain)
        pairs: dict[LadderStepName, tuple[Outputs, Outputs]] = {
            'preprocessing': (self._baseline, deployed),
            'rewritten functions': rewriters,
            'exporter or runtime': (self.rewritten_outputs, self.converted),
            'host post-processing': host,
        }
        steps = self.measure(self.samples, pairs)
        functions = (cause.rewritten_function(case.export) for cause in causes if cause.step == 'rewritten functions')
        steps['rewritten functions'].places = list(dict.fromkeys(filter(None, functions)))
        if not same_input:
            steps['preprocessing'].places = self._input_differences(self.samples[0])
        return steps

    def _decode_plainly(self, sample: ImageSample) -> Detections:
        """Take the graph's boxes back to the image's pixels, and do nothing else."""
        hosted, outputs = self.rewritten_outputs[sample.name], self.raw_outputs([sample])[sample.name]
        accepts_host_cause = any(cause.step == 'host post-processing' for cause in self._case.accepted)
        has_plain_boxes = len(outputs) > 1 and not self._case.export.deployment.decodes_on_host  # ncnn has one output.
        if not has_plain_boxes or accepts_host_cause or not hosted.boxes.any():
            return hosted
        rows = outputs[0][0, :, 4] > 0
        metadata = self.prepared(sample)[1][0].metainfo
        top, _, left, _ = metadata.get('pad_param', metadata.get('border', np.zeros(4)))
        scale = np.resize(metadata.get('scale_factor', 1.0), 4)
        plain = Detections(
            (outputs[0][0, rows, :4] - [left, top] * 2) / scale, outputs[0][0, rows, 4], outputs[1][0, rows]
        )
        return replace(plain, masks=hosted.masks) if len(plain) == len(hosted) else plain

    def _input_differences(self, sample: ImageSample) -> list[str]:
        case = self._case
        ours = case.reference.preprocess(sample, case.accepted_imitations)
        theirs = case.detector.preprocess(sample)
        found = []
        if ours['inputs'].shape != theirs['inputs'].shape:
            found.append(f'input shape: {list(ours["inputs"].shape)} becomes {list(theirs["inputs"].shape)}')
        elif change := float((ours['inputs'] - theirs['inputs']).abs().max()):
            found.append(f'input values differ by up to {change:.3g}')
        for key in _METADATA:
            before, after = (_rounded(side['data_samples'][0].get(key)) for side in (ours, theirs))
            if before != after:
                found.append(f'{key}: {before} becomes {after}')
        return found


def _rounded(value: Any) -> Any:
    return None if value is None else np.round(value, 3).tolist()
