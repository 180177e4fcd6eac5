"""Outputs that a board has recorded for a bundle. They are decoded like any others, so they serve every task."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmdeploy_parity.check.interfaces import ConvertedModel, Evidence, Runner, Task
from mmdeploy_parity.compare.comparator import Judgement, P
from mmdeploy_parity.compare.raw import are_finite
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.explain.explanation import Explanation
from mmdeploy_parity.explain.status import carried_over
from mmdeploy_parity.files import read_text
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.results.explanation import Finding, LadderStep
from mmdeploy_parity.runtimes.dumps import read_attributes, read_dump
from mmdeploy_parity.samples.arrays import in_order, read_arrays
from mmdeploy_parity.samples.names import Sample
from mmdeploy_parity.settings import Precision
from mmdeploy_parity.store.spool import SpoolByName

RUNTIME = 'recorded'
# Holds the digest of the build, for programs that dump raw outputs to copy beside them.
BUILD_FILE = 'build.sha256'
UNTIED = (
    'The recorded outputs do not say which build made them, so they may be those of another. '
    f'Record them from a new bundle, or copy its {BUILD_FILE} beside raw dumps.'
)


class Recording:
    """Each sample's outputs, from the bundle's script or from raw dumps.

    Args:
        build: The digest of the build that is under test.
        fed: Gives what the bundle holds for a sample.
        like: Gives the ONNX model's outputs for a sample, from which raw dumps take their shapes.

    Attributes:
        is_tied: Whether all of it is known to come from that build.
    """

    def __init__(
        self,
        folder: Path,
        build: str,
        samples: Sequence[Sample],
        fed: Callable[[Any], Arrays],
        like: Callable[[Any], Arrays],
        output_names: Sequence[str],
    ):
        require_folder(folder)
        self._folder = folder / 'outputs' if (folder / 'outputs').is_dir() else folder
        if self._folder != folder and _holds_outputs(folder):
            raise InputError(f'{folder} holds outputs, and so may {self._folder}. Move the old ones away.')
        self._build = build
        self._output_names = output_names
        self._attributes = read_attributes(self._folder, len(output_names))
        self.is_tied = True
        self.outputs = SpoolByName()
        for number, sample in enumerate(samples):
            archive = self._folder / f'{number}.npz'
            dump = self._folder / f'{number}_0.bin'
            if archive.is_file() and dump.is_file():
                raise InputError(
                    f'{self._folder} has both {archive.name} and {dump.name}, which are two recordings of one sample. '
                    'Move away the files of the one that is not to be judged.'
                )
            if archive.is_file():
                self.outputs[sample.name] = self._read_archive(archive, fed(sample), like(sample))
            else:
                self.outputs[sample.name] = self._read_dumps(number, like(sample))

    def _read_archive(self, archive: Path, fed: Arrays, like: Arrays) -> Arrays:
        arrays = read_arrays(archive)
        inputs, build = arrays.pop('inputs_sha256', None), arrays.pop('build_sha256', None)
        if inputs is not None and inputs.astype(np.uint8).tobytes() != inputs_digest(fed):
            raise InputError(f'{archive} was recorded for other inputs. Give the samples of the bundle, in its order.')
        self._require_build(None if build is None else build.astype(np.uint8).tobytes().hex(), archive)
        outputs = in_order(arrays, self._output_names, archive)
        # Some releases of the runtime return flat arrays.
        return [a.reshape(b.shape) if a.ndim == 1 and a.size == b.size else a for a, b in zip(outputs, like)]

    def _read_dumps(self, number: int, like: Arrays) -> Arrays:
        dumps = [self._folder / f'{number}_{position}.bin' for position in range(len(like))]
        for dump in dumps:
            if not dump.is_file():
                raise InputError(
                    f'{self._folder} has neither {number}.npz nor {dump.name}. Record every sample and output.'
                )
        self._require_build(None, dumps[0])
        return list(map(read_dump, dumps, like, self._attributes))

    def _require_build(self, named: str | None, file: Path) -> None:
        beside, bundled = self._folder / BUILD_FILE, self._folder.parent / BUILD_FILE
        # The bundle around a folder of outputs may have been written again since, so it can only speak against them.
        if named is None and beside.is_file() and not (self._folder / 'manifest.json').is_file():
            named = read_text(beside).strip()
        self.is_tied = self.is_tied and named is not None
        if named is None:
            named = next((read_text(other).strip() for other in (beside, bundled) if other.is_file()), None)
        if named not in (None, self._build):
            raise InputError(
                f'{file} was recorded for another build: the model, its settings or its calibration data differ. '
                'Write a new bundle with --bundle, and record again.'
            )


class RecordedModel(ConvertedModel):
    """What a board made of a bundle. Its source is the simulator's build or, if that has crashed, the ONNX model."""

    def __init__(self, recording: Recording, precision: Precision, source: ConvertedModel):
        super().__init__(RUNTIME, precision, [], source)
        self._recording = recording

    def open(self, task: Task[P]) -> Runner[P]:
        def outputs(sample: Sample) -> Arrays:
            return self._recording.outputs[sample.name]

        return Runner(lambda sample: task.decode(sample, outputs(sample)), outputs)

    def not_checked(self) -> list[str]:
        untied = [] if self._recording.is_tied else ['That these outputs are from this very build: they do not say.']
        return [*untied, "Your program's own pre- and post-processing on the board."]

    def inherited(self, explanation: Explanation) -> Explanation:
        """No experiment has run on the board, so what is proven of the simulator is only suspected of other outputs."""
        broken = sum(not are_finite(*outputs) for outputs in self._recording.outputs.values())
        findings = []
        for finding in explanation.findings:
            # NaN equals nothing, not even the simulator's NaN on the same samples.
            gap = finding.experiment.gap_with if finding.experiment else None
            is_shared = broken > 0 and gap is not None and gap.non_finite_samples == broken
            findings.append(finding if is_shared else carried_over(finding, "the board's own arithmetic"))
        return replace(explanation, findings=findings)

    def remarks(self, evidence: Evidence, judgement: Judgement, findings: Sequence[Finding]) -> Explanation:
        remarks, simulated = Explanation(unexplained=False), evidence.source
        if simulated is None or simulated.model.is_onnx_export:
            return remarks
        gap = evidence.judge(simulated.predictions, evidence.converted.predictions)
        remarks.ladder = [LadderStep(step='simulator to board', differs=gap.fails, gap=gap.summary)]
        if gap.fails:
            remarks.notes = ["The recorded outputs differ from the simulator's."]
        elif findings:
            remarks.notes = ["The recorded outputs agree with the simulator's, so they have its causes."]
        return remarks


def _holds_outputs(folder: Path) -> bool:
    return (folder / '0.npz').is_file() or (folder / '0_0.bin').is_file()


def require_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f'The recorded outputs must be a folder, and there is none at {folder}.')


def inputs_digest(arrays: Arrays) -> bytes:
    return hashlib.sha256(b''.join((array.astype(np.float32) + 0).tobytes() for array in arrays)).digest()
