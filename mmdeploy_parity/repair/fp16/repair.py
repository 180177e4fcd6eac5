"""Apply the edits in turn, and keep those that leave the fp32 outputs as they were."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Optional

import onnx

from mmdeploy_parity.errors import RunnerError
from mmdeploy_parity.graph.edit import EditableGraph
from mmdeploy_parity.repair.extents import Baseline, Extent, Sample, fold_constants, measure, survey
from mmdeploy_parity.repair.fp16.constants import raise_guard, soften_mask
from mmdeploy_parity.repair.fp16.identities import centre_moment, fold_softplus, shift_exponentials
from mmdeploy_parity.repair.fp16.limits import LARGEST, Extents
from mmdeploy_parity.repair.fp16.ratios import normalise_ratio
from mmdeploy_parity.repair.fp16.rescale import rescale
from mmdeploy_parity.repair.fp16.sums import centre_sum

_NodeEdit = Callable[[EditableGraph, onnx.NodeProto, Extents], Optional[str]]
# A number times this overflows fp32 if the number overflows fp16.
_RANGE_RATIO = 2.0**112


@dataclass(frozen=True)
class Fp16Repair:
    """A model with the inputs and outputs of the original.

    Attributes:
        changes: A sentence for each change.
        edits: The kinds of edit that made them. Pass one as ``without`` to learn whether it is idle.
    """

    model: onnx.ModelProto
    changes: list[str]
    edits: list[str]


class Fp16Repairer:
    """Edits a model so that in fp16 it does not overflow, lose a guard, or cancel in a covariance or a final sum.

    The edits are fitted to ``samples``. Judge the result in the simulator, on other samples. The repairs that one
    repairer makes share their runs in fp32.

    Args:
        model: An fp32 model. It is not changed.
        samples: Its inputs, by name.
    """

    def __init__(self, model: onnx.ModelProto, samples: Sequence[Sample]):
        self._samples = samples
        self.baseline = Baseline(model, samples)
        self.model = fold_constants(model, samples)
        self.extents = measure(self.model, samples)
        self._tried: dict[bytes, dict[str, Extent] | None] = {}

    def repair(self, without: Collection[str] = ()) -> Fp16Repair | None:
        """Edit the model, but for some kinds of edit, as `Fp16Repair.edits` names them.

        Returns:
            None if there is nothing to edit, if every edit would change the fp32 outputs by more than rounding does,
            or if an overflow that reaches the outputs remains.
        """
        inputs = (self.extents.get(value.name) for value in self.model.graph.input)
        if any(extent and extent.peak > LARGEST for extent in inputs):
            return None
        editor = _Editor(self, without)
        for edit in (soften_mask, centre_moment, centre_sum, shift_exponentials, fold_softplus):
            editor.edit_nodes(edit)
        before = set(editor.extents)
        editor.edit_nodes(normalise_ratio)
        editor.rescale(never_lift=editor.extents.keys() - before)
        editor.edit_nodes(raise_guard)
        if not editor.changes or editor.still_overflows():
            return None
        changes = [change for group in editor.changes.values() for change in group]
        return Fp16Repair(editor.model, changes, list(editor.changes))

    def extents_if_faithful(self, edited: onnx.ModelProto) -> dict[str, Extent] | None:
        """Return the extents of an edited model, or None unless it runs and gives the original's outputs."""
        key = hashlib.sha256(edited.SerializeToString()).digest()
        if key not in self._tried:
            self._tried[key] = None
            with suppress(RunnerError):
                extents, outputs = survey(edited, self._samples)
                self._tried[key] = extents if self.baseline.allows(outputs) else None
        return self._tried[key]


class _Editor:
    def __init__(self, repairer: Fp16Repairer, without: Collection[str]):
        self._repairer, self._without = repairer, without
        self.model, self.extents = repairer.model, repairer.extents
        self.changes: dict[str, list[str]] = {}

    def edit_nodes(self, edit: _NodeEdit) -> None:
        """Edit every node that can be. If that changes the outputs, halve the set to find the nodes at fault."""
        if edit.__name__ in self._without:
            return
        pending = [{node.output[0] for node in self.model.graph.node if node.output[0] in self.extents}]
        while pending:
            chosen, graph = pending.pop(), EditableGraph(self.model)
            nodes = [node for node in graph.nodes if node.output[0] in chosen]
            done = {node.output[0]: change for node in nodes if (change := edit(graph, node, self.extents))}
            if not self._adopt(graph, edit.__name__, list(done.values())) and len(done) > 1:
                names = list(done)
                pending += [set(names[len(names) // 2 :]), set(names[: len(names) // 2])]

    def rescale(self, never_lift: Collection[str]) -> None:
        if 'rescale' not in self._without:
            graph = EditableGraph(self.model)
            self._adopt(graph, 'rescale', rescale(graph, self.extents, never_lift))

    def still_overflows(self) -> bool:
        """Tell whether infinities, put where fp16 would have them, change the outputs. Some do no harm."""
        too_large = {name for name, extent in self.extents.items() if extent.peak > LARGEST}
        graph = EditableGraph(self.model)
        for node in [node for node in graph.nodes if node.output[0] in too_large]:
            value = graph.add_like(node, node.input)
            graph.add('Mul', graph.add('Mul', value, _RANGE_RATIO), 1 / _RANGE_RATIO, output=node.output[0])
        return bool(too_large) and not self._repairer.baseline.matches(graph.to_model())

    def _adopt(self, graph: EditableGraph, edit: str, changes: list[str]) -> bool:
        if not changes:
            return False
        model = graph.to_model()
        extents = self._repairer.extents_if_faithful(model)
        if extents is None:
            return False
        self.model, self.extents = model, extents
        self.changes.setdefault(edit, []).extend(changes)
        return True
