"""An RKNN build with some repairs applied."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import onnx

from mmdeploy_parity.explain.causes.base import BuildRepair
from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.repair.fp16.repair import repair_fp16
from mmdeploy_parity.repair.split import SplitOutputs, split_outputs
from mmdeploy_parity.runners.engine import Arrays
from mmdeploy_parity.runtimes.rknn.explain.calibration import calibration_remedies, more_calibration
from mmdeploy_parity.runtimes.rknn.explain.case import BuildCase, Remedy
from mmdeploy_parity.runtimes.rknn.explain.experiments import BuildExperiments
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.store.spool import Mapped


def repaired_by(way: BuildRepair, cause_ids: Iterable[str]) -> list[str]:
    return [cause_id for cause_id in cause_ids if way in find_cause(cause_id).build_repairs]


@dataclass(frozen=True)
class EditedBuild:
    """A build, and what the host must do to its outputs.

    Attributes:
        changes: How it differs from the user's, in sentences.
        fp16_edits: The kinds of edit that keep the graph within fp16.
    """

    build: RknnBuild
    changes: Sequence[str] = ()
    split: SplitOutputs | None = field(default=None, compare=False)
    fp16_edits: Sequence[str] = ()

    def join(self, outputs: Arrays) -> Arrays:
        """Turn this build's outputs into those of the user's model."""
        return self.split.join(outputs) if self.split else outputs

    def as_case(self, original: BuildCase) -> BuildCase:
        """Return the original's samples and judge with this build, which is fed rightly."""
        model = RknnModel(self.build).at(original.inputs[0])
        return replace(
            original,
            model=model,
            simulator=None,
            fed=Mapped(model.right_feed, original.inputs),
            judge=lambda outputs: original.judge(Mapped(self.join, outputs)),
        )


class BuildEditor:
    """Applies the repairs of causes to a case's conversion.

    Args:
        case: It holds only the samples that a repair may be fitted to.
        scratch: A folder for edited graphs and calibration data.
        may_split: Whether the caller can take other outputs than before.
    """

    def __init__(self, case: BuildCase, scratch: Path, *, may_split: bool):
        self._case, self._scratch, self._may_split = replace(case, simulator=None), scratch, may_split
        self._samples = Mapped(lambda inputs: dict(zip(case.model.input_names, inputs)), case.inputs)
        self._made: dict[tuple[frozenset[str], frozenset[str]], EditedBuild] = {}

    def convert(self, cause_ids: Collection[str], without: Collection[str] = ()) -> EditedBuild:
        """Repair those of the causes that have a repair here, leaving out the fp16 edits of the kinds ``without``."""
        key = frozenset(cause_ids), frozenset(without)
        if key not in self._made:
            self._made[key] = self._edit_graph(self._recalibrate(cause_ids), cause_ids, without)
        return self._made[key]

    @cached_property
    def _calibration_remedies(self) -> list[Remedy]:
        if not self._case.model.build.quantises:
            return []
        corrections = [remedy for remedy in calibration_remedies(self._case) if remedy.calibration]
        added = replace(more_calibration(self._case), method='Added the samples that were not held out to calibration.')
        return [*corrections, added]

    def _recalibrate(self, cause_ids: Collection[str]) -> EditedBuild:
        remedies = [remedy for remedy in self._calibration_remedies if remedy.id in cause_ids]
        if not remedies:
            return EditedBuild(self._case.model.build)
        with closing(BuildExperiments(self._case, self._scratch)) as experiments:
            return EditedBuild(experiments.build(remedies, held_out=()), [remedy.method for remedy in remedies])

    def _edit_graph(
        self, edited_build: EditedBuild, cause_ids: Collection[str], without: Collection[str]
    ) -> EditedBuild:
        model = self._case.model
        if model.build.config.get('dynamic_input'):  # An edited graph has the first of these shapes alone.
            return edited_build
        if repaired_by('edit for fp16', cause_ids):
            edited = repair_fp16(model.onnx, self._samples, without=without)
            if edited:
                return replace(self._with_graph(edited_build, edited.model, edited.changes), fp16_edits=edited.edits)
        if self._may_split and repaired_by('split outputs', cause_ids):
            split = split_outputs(model.onnx, self._samples)
            if split:
                return replace(self._with_graph(edited_build, split.model, split.changes), split=split)
        return edited_build

    def _with_graph(self, edited_build: EditedBuild, graph: onnx.ModelProto, changes: Sequence[str]) -> EditedBuild:
        file = self._scratch / f'{len(self._made)}.onnx'
        # The graph is already cut and sized as load_onnx asked, which leaves its outputs without types.
        onnx.save(onnx.shape_inference.infer_shapes(graph), str(file))
        build = edited_build.build.model_copy(update=dict(onnx_file=file, load_onnx={}))
        return EditedBuild(build, [*edited_build.changes, *changes])


def settings_of(build: RknnBuild) -> dict[str, dict]:
    """Return a build in the form of a settings file, but for its calibration list."""
    sections = {name: dict(getattr(build, name)) for name in ('config', 'load_onnx', 'build', 'inference')}
    sections['hybrid'] = {'fp16_tensors': build.fp16_tensors} if build.fp16_tensors else {}
    sections['model_input'] = build.model_input.model_dump(exclude_unset=True)
    return {name: section for name, section in sections.items() if section}
