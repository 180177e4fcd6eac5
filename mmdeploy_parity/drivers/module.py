"""Check a plain PyTorch module, its ONNX export and its RKNN build in one run. Needs no OpenMMLab package."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mmdeploy_parity.check.checker import Checker
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.drivers.module_samples import ModuleSamples, require_shapes
from mmdeploy_parity.drivers.simulate import (
    Board,
    Simulation,
    judge_model,
    load_build,
    simulate,
    with_raw_pixels_assumed,
)
from mmdeploy_parity.drivers.tensor_samples import check_fed, check_inputs
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.runners.module import export_module
from mmdeploy_parity.runners.onnx import OnnxEngine, load_graph
from mmdeploy_parity.runtimes.onnxruntime import OnnxModel
from mmdeploy_parity.runtimes.rknn.simulated import Calling
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.settings import ParitySettings
from mmdeploy_parity.store.owner import OwnedFolder
from mmdeploy_parity.tasks.meaning import Meaning
from mmdeploy_parity.tasks.module import ModuleTask

OWN_EXPORT = 'run/model.onnx'


@dataclass(frozen=True)
class ModuleCheck:
    """The arguments of `mmdeploy_parity.api.check_module` that say what to check."""

    module: torch.nn.Module
    samples: ModuleSamples
    onnx_file: Path | None
    rknn: str | Path | Mapping[str, Any] | None
    board: Board
    settings: ParitySettings
    meaning: Meaning

    def check(self, run: Run) -> Simulation | None:
        """Check the user's export, or else a new one."""
        run.expect(['torch2onnx', 'onnx2rknn'] if self.rknn else ['torch2onnx'])
        return self._check_file(run, self.onnx_file or self._export(run, run.files, OWN_EXPORT))

    def check_fresh_export(self, run: Run, folder: OwnedFolder, name: str) -> Simulation | None:
        """Export again, in the form of the user's file, and check that. No board has recorded its outputs."""
        shipped = folder, f'{Path(name).stem}.rknn'
        return replace(self, board=Board())._check_file(run, self._export(run, folder, name), shipped)

    def _export(self, run: Run, folder: OwnedFolder, name: str) -> Path:
        first = self.samples.samples[0]
        count = len(ModuleTask(self.module, self.meaning).reference_outputs(first))
        like = load_graph(self.onnx_file, weights=False) if self.onnx_file else None
        with run.terminal.step('Exporting the model'), folder.writing(name) as partial:
            export_module(self.module, first.inputs(), self.samples.input_names, count, partial, like)
        return folder.path / name

    def _check_file(self, run: Run, file: Path, shipped: tuple[OwnedFolder, str] | None = None) -> Simulation | None:
        run.depend_on('ONNX model', file, is_input=file == self.onnx_file)
        built = load_build(run, file, self.rknn) if self.rknn else None
        engine = OnnxEngine(file)
        inputs = [meta.name for meta in engine.inputs]
        task = ModuleTask(self.module, self.meaning, _positions(inputs, self.samples.input_names))
        for sample in self.samples.samples:
            require_shapes(sample, task, engine)
        checker, exported = Checker(task, self.samples.samples, run, self.settings), OnnxModel([file])
        judge_model(checker, exported, 'torch2onnx')
        if built is None:
            return None
        if (built.input_names, built.output_names) != (inputs, engine.output_names):
            checker, exported = self._checker_for_part(run, built, engine), OnnxModel([file], graph=built.onnx)
        fed = self.samples.fed(built.input_names)
        for sample in self.samples.samples:
            check_inputs(sample.name, checker.task.feed(sample), built.ports)
            if fed:
                check_fed(sample.name, fed(sample), built, run)
        calling = Calling(fed, host_may_normalise=fed is not None)
        return simulate(checker, with_raw_pixels_assumed(checker, built), exported, calling, self.board, shipped)

    def _checker_for_part(self, run: Run, built: RknnModel, whole: OnnxEngine) -> Checker:
        """Return the checker for a build whose ``load_onnx`` chooses or reorders the inputs and outputs."""
        names = self.samples.input_names
        if not {*built.input_names} <= {*names} or not {*built.output_names} <= {*whole.output_names}:
            raise InputError('load_onnx cuts the model at inner tensors. Use the tensors command for such a part.')
        outputs = _positions(built.output_names, whole.output_names)
        task = ModuleTask(self.module, self.meaning, _positions(built.input_names, names), outputs)
        return Checker(task, self.samples.samples, run, self.settings)


def _positions(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    return [list(names).index(name) for name in wanted]
