"""Say which step between PyTorch and the converted model brings the gap, whether or not its cause is known."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mmdeploy_parity.detections import Detections
from mmdeploy_parity.explain.case import DetectorCase, Outputs, differs
from mmdeploy_parity.explain.causes.detector import DetectorCause
from mmdeploy_parity.explain.causes.imitated import LadderStepName
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.models.rewritten import Rewriter, RewrittenModel
from mmdeploy_parity.results.explanation import LadderStep
from mmdeploy_parity.samples.images import ImageSample

_METADATA = ('img_shape', 'pad_shape', 'scale_factor', 'pad_param', 'border')


class Ladder:
    """The runners between the reference and the converted model, on a few samples."""

    def __init__(self, case: DetectorCase, samples: Sequence[ImageSample], baseline: Outputs, converted: Outputs):
        self._case = case
        self._baseline = baseline
        self.samples = samples
        self.converted = converted
        self.rewritten = RewrittenModel(case.export.deployment, case.export.model)

    def prepared(self, sample: ImageSample) -> tuple[list[np.ndarray], list]:
        """Return the converted model's inputs for a sample, and their metadata."""
        data = self._case.detector.preprocess(sample)
        return [data['inputs'].cpu().numpy()], data['data_samples']

    def raw_rewritten(
        self, samples: Sequence[ImageSample], without: Collection[Rewriter] = ()
    ) -> dict[ImageSample, list[np.ndarray]]:
        prepared = {sample: self.prepared(sample) for sample in samples}
        with self.rewritten.active(without=without):
            return {sample: self.rewritten.forward(*prepared[sample]) for sample in samples}

    def run_rewritten(self, samples: Sequence[ImageSample], without: Collection[Rewriter] = ()) -> Outputs:
        raw = self.raw_rewritten(samples, without)
        return {sample: self._case.decode(sample, outputs) for sample, outputs in raw.items()}

    @cached_property
    def raw_outputs(self) -> dict[ImageSample, list[np.ndarray]]:
        return self.raw_rewritten(self.samples)

    @cached_property
    def rewritten_outputs(self) -> Outputs:
        """What the converted model would find if the exporter and the runtime were exact."""
        return {sample: self._case.decode(sample, outputs) for sample, outputs in self.raw_outputs.items()}

    @property
    def exporter_differs(self) -> bool:
        return differs(self._case.gap(self.rewritten_outputs, self.converted))

    def on_deployed_input(self, causes: Sequence[DetectorCause] = ()) -> Outputs:
        """Run the reference on the converted model's input, imitating the accepted causes and ``causes``."""
        case = self._case
        ordered = sorted([*case.accepted, *causes], key=lambda cause: cause.nesting)
        imitations = [cause.imitate(case.export) for cause in ordered]
        imitations.append(Imitation('deployed input', edit_steps=lambda _: case.detector.steps))
        return {sample: case.reference.run(sample, imitations) for sample in self.samples}

    def steps(self, causes: Sequence[DetectorCause]) -> dict[LadderStepName, LadderStep]:
        """Measure each step. ``causes`` are the proven ones, which name their own places."""
        case = self._case
        same_input = case.detector.steps == case.reference.steps(case.accepted_imitations)
        deployed = (
            {sample: self._baseline[sample] for sample in self.samples} if same_input else self.on_deployed_input()
        )
        # A known fault of the host's is taken out of the rewriters' step. An unknown one shows in the boxes.
        on_host = [cause for cause in causes if cause.step == 'host post-processing']
        if on_host:
            hosted = self.on_deployed_input(on_host)
            host, rewriters = (deployed, hosted), (hosted, self.rewritten_outputs)
        else:
            plain = {sample: self._decode_plainly(sample) for sample in self.samples}
            host, rewriters = (plain, self.rewritten_outputs), (deployed, plain)
        runners: dict[LadderStepName, tuple[Outputs, Outputs]] = {
            'preprocessing': (self._baseline, deployed),
            'rewritten functions': rewriters,
            'exporter or runtime': (self.rewritten_outputs, self.converted),
            'host post-processing': host,
        }
        steps = {}
        for name, (ours, theirs) in runners.items():
            gap = case.gap(ours, theirs, self.samples)
            functions = (cause.rewritten_function(case.export) for cause in causes if cause.step == name)
            places = list(dict.fromkeys(filter(None, functions))) if name == 'rewritten functions' else []
            steps[name] = LadderStep(step=name, differs=differs(gap), gap=gap, places=places)
        if not same_input:
            steps['preprocessing'].places = self._input_differences(self.samples[0])
        return steps

    def _decode_plainly(self, sample: ImageSample) -> Detections:
        """Take the graph's boxes back to the image's pixels, and do nothing else."""
        hosted, outputs = self.rewritten_outputs[sample], self.raw_outputs[sample]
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
