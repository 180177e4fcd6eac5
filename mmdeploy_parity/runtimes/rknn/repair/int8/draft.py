"""An int8 build while the search edits it."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from mmdeploy_parity.graph.parts import FixedGraph
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.repair.extents import Baseline
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.runtimes.rknn.int8.layers import Layers
from mmdeploy_parity.runtimes.rknn.repair.edits import EditedBuild
from mmdeploy_parity.runtimes.rknn.repair.int8.trials import Candidate

_SAMPLES_TO_CONFIRM = 2


@dataclass(frozen=True)
class Draft:
    """Each change gives a new draft.

    Attributes:
        model: The build's graph, with its constants folded.
        calibration: Some of the calibration samples, as the graph sees them.
    """

    edited: EditedBuild
    model: onnx.ModelProto
    layers: Layers
    calibration: Sequence[Arrays]
    scratch: Path

    @classmethod
    def of(cls, edited: EditedBuild, model: onnx.ModelProto, calibration: Sequence[Arrays], scratch: Path) -> Draft:
        graph = FixedGraph(model, calibration[0])
        folded = graph.part(graph.inputs, graph.outputs)
        folded.metadata_props.extend(model.metadata_props)
        return cls(edited, folded, Layers(graph), calibration, scratch)

    def with_graph(self, model: onnx.ModelProto, changes: Sequence[str]) -> Draft:
        """Take an edit of the body, unless it changes the heads in fp32. The tail is the same, and may break ties."""
        if not changes:
            return self
        graph, heads = self.layers.graph, self.layers.heads or self.layers.graph.outputs
        new = FixedGraph(model, self.calibration[0])
        samples = [dict(zip(graph.inputs, row)) for row in self.calibration[:_SAMPLES_TO_CONFIRM]]
        if not Baseline(graph.part(graph.inputs, heads), samples).matches(new.part(graph.inputs, heads)):
            return self
        return replace(
            self, edited=self.edited.with_graph(model, self._new_file(), changes), model=model, layers=Layers(new)
        )

    def with_settings(self, *changes: str, **fields: object) -> Draft:
        """Change fields of the build."""
        build = self.edited.build.model_copy(update=fields)
        return replace(self, edited=replace(self.edited, build=build, changes=[*self.edited.changes, *changes]))

    def with_option(self, key: str, value: str) -> Draft:
        return self.with_settings(f'Set {key}={value!r}.', config={**self.edited.build.config, key: value})

    def candidate(self, name: str = 'int8') -> Candidate:
        return Candidate(name, self.edited, self.layers.share_of_arithmetic(self.edited.build.fp16_tensors))

    def in_fp16(self) -> Candidate:
        build = self.edited.build
        arguments = {key: value for key, value in build.build.items() if key != 'auto_hybrid'}
        fields = dict(build={**arguments, 'do_quantization': False}, calibration=[], fp16_tensors=[], tensor_ranges={})
        return Candidate('fp16', self.with_settings('Built the model in fp16.', **fields).edited, 1.0)

    def mixed(self, nodes: Collection[str]) -> Candidate:
        """Keep some nodes in fp16."""
        tensors = self.layers.tensors_of(nodes)
        share, count = self.layers.share_of_arithmetic(tensors), plural(len(tensors), 'tensor')
        if set(nodes) == set(self.layers.tail):
            name, change = 'int8, tail in fp16', f'Kept the {count} after the last layers with weights in fp16.'
        else:
            name, change = f'int8, {count} in fp16', f'Kept {count} in fp16, with {share:.1%} of the arithmetic.'
        kept = list(dict.fromkeys([*self.edited.build.fp16_tensors, *tensors]))
        return self.with_settings(change, fp16_tensors=kept).candidate(name)

    def cut(self) -> Candidate | None:
        """End the build at the heads, and leave the tail to the host. None if the tail needs more than the heads."""
        layers, build = self.layers, self.edited.build
        entering = layers.graph.boundary(layers.tail)[0]
        if not entering or not set(entering) <= set(layers.heads) or build.config.get('dynamic_input'):
            return None
        change = f'The build ends at its {plural(len(layers.heads), "head")}, and the host runs the rest.'
        saved = replace(self, edited=self.edited.with_graph(self.model, self._new_file(), [change]))
        kept = [name for name in build.fp16_tensors if layers.graph.producer.get(name) in layers.body]
        fields = dict(load_onnx={'outputs': layers.heads}, host_tail=True, fp16_tensors=kept)
        return saved.with_settings(**fields).candidate('int8, cut at the heads')

    def _new_file(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch), 'model.onnx')
