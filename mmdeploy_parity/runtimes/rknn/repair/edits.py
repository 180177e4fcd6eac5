"""An RKNN build with some repairs applied."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import onnx

from mmdeploy_parity.explain.causes.base import BuildRepair
from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.explain.causes.general import OperatorMismatch
from mmdeploy_parity.repair.extents import Baseline
from mmdeploy_parity.repair.fp16.repair import Fp16Repairer
from mmdeploy_parity.runtimes.rknn.explain.calibration import calibration_changes, more_calibration
from mmdeploy_parity.runtimes.rknn.explain.case import BuildCase, BuildChange
from mmdeploy_parity.runtimes.rknn.explain.experiments import BuildExperiments
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.pools import chain_pools
from mmdeploy_parity.store.spool import Mapped

_ON_THE_CPU = (
    "The toolkit puts the operators that find those largest values on the board's CPU, and logs "
    '"Unkown op target" for them. They cost time there, so time this model on a board.'
)


def repaired_by(way: BuildRepair, cause_ids: Iterable[str]) -> list[str]:
    return [cause_id for cause_id in cause_ids if way in find_cause(cause_id).build_repairs]


@dataclass(frozen=True)
class EditedBuild:
    """A build that differs from the user's.

    Attributes:
        changes: How it differs, in sentences.
        fp16_edits: The kinds of edit that keep the graph within fp16.
        has_new_graph: Whether its ONNX model was edited.
        is_fitted: Whether test samples went into it.
    """

    build: RknnBuild
    changes: Sequence[str] = ()
    fp16_edits: Sequence[str] = ()
    has_new_graph: bool = False
    is_fitted: bool = False

    def with_graph(self, graph: onnx.ModelProto, file: Path, changes: Sequence[str]) -> EditedBuild:
        """Save an edit of the graph that the toolkit sees, which is already cut and sized as load_onnx asked."""
        onnx.save(onnx.shape_inference.infer_shapes(graph), str(file))  # Cutting leaves the outputs without types.
        build = self.build.model_copy(update=dict(onnx_file=file, load_onnx={}))
        return replace(self, build=build, changes=[*self.changes, *changes], has_new_graph=True)

    def as_case(self, original: BuildCase) -> BuildCase:
        """Return the original's samples and judge with this build, which is fed rightly."""
        model = RknnModel(self.build).at(original.inputs[0])
        return replace(original, model=model, simulator=None, fed=Mapped(model.right_feed, original.inputs))


class BuildEditor:
    """Applies the repairs of causes to a case's conversion.

    Args:
        case: It holds only the samples that a repair may be fitted to.
        scratch: A folder for edited graphs and calibration data.
    """

    def __init__(self, case: BuildCase, scratch: Path):
        self._case, self._scratch = replace(case, simulator=None), scratch
        self._samples = Mapped(lambda inputs: dict(zip(case.model.input_names, inputs)), case.inputs)
        self._made: dict[tuple[frozenset[str], frozenset[str]], EditedBuild] = {}
        self._repairers: dict[bool, Fp16Repairer] = {}

    def convert(self, cause_ids: Collection[str], without: Collection[str] = ()) -> EditedBuild:
        """Repair those of the causes that have a repair here, leaving out the fp16 edits of the kinds ``without``."""
        key = frozenset(cause_ids), frozenset(without)
        if key not in self._made:
            self._made[key] = self._edit_graph(self._recalibrate(cause_ids), cause_ids, without)
        return self._made[key]

    @cached_property
    def _calibration_changes(self) -> list[BuildChange]:
        if not self._case.model.build.quantises:
            return []
        corrections = [change for change in calibration_changes(self._case) if change.calibration]
        added = replace(more_calibration(self._case), method='Added the samples that were not held out to calibration.')
        return [*corrections, added]

    def _recalibrate(self, cause_ids: Collection[str]) -> EditedBuild:
        changes = [change for change in self._calibration_changes if change.id in cause_ids]
        if not changes:
            return EditedBuild(self._case.model.build)
        with closing(BuildExperiments(self._case, self._scratch)) as experiments:
            build = experiments.build(changes, held_out=())
        is_fitted = any(change.adds_calibration for change in changes)
        return EditedBuild(build, [change.method for change in changes], is_fitted=is_fitted)

    def _edit_graph(
        self, edited_build: EditedBuild, cause_ids: Collection[str], without: Collection[str]
    ) -> EditedBuild:
        model, graph = self._case.model, self._case.model.onnx
        # An edited graph would have the first of several shapes alone, and no tail.
        if model.build.config.get('dynamic_input') or model.build.host_tail:
            return edited_build
        file = Path(tempfile.mkdtemp(dir=self._scratch), 'model.onnx')
        if OperatorMismatch.id in cause_ids:
            graph, changes = chain_pools(graph)
            if changes and Baseline(model.onnx, self._samples[:1]).matches(graph):
                edited_build = edited_build.with_graph(graph, file, changes)
            else:
                graph = model.onnx
        if repaired_by('edit for fp16', cause_ids) and (edited := self._for_fp16(graph).repair(without)):
            costs = [_ON_THE_CPU] if 'normalise_ratio' in edited.edits else []
            edited_build = edited_build.with_graph(edited.model, file, [*edited.changes, *costs])
            return replace(edited_build, fp16_edits=edited.edits, is_fitted=True)
        return edited_build

    def _for_fp16(self, graph: onnx.ModelProto) -> Fp16Repairer:
        """Return the repairer of the model's own graph, or of the one with smaller pools."""
        is_own = graph is self._case.model.onnx
        if is_own not in self._repairers:
            self._repairers[is_own] = Fp16Repairer(graph, self._samples)
        return self._repairers[is_own]


def settings_of(build: RknnBuild) -> dict[str, dict]:
    """Return a build in the form of a settings file, but for its calibration list."""
    sections = {name: dict(getattr(build, name)) for name in ('config', 'load_onnx', 'build', 'inference')}
    sections['hybrid'] = build.model_dump(include={'fp16_tensors', 'tensor_ranges', 'host_tail'}, exclude_defaults=True)
    sections['model_input'] = build.model_input.model_dump(exclude_unset=True)
    return {name: section for name, section in sections.items() if section}
