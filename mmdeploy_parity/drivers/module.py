"""Check a plain PyTorch module, its ONNX export and its RKNN build in one run. Needs no OpenMMLab package."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Optional

import numpy as np
import torch

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.drivers.tensors import Board, TensorSamples, check_rknn, load_model
from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.explain.tensor_export import TracedModel
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.results.report import RepairResult
from mmdeploy_parity.runners.module import argument_names, as_array, evaluating, export_module, run_module
from mmdeploy_parity.runners.onnx import OnnxEngine, graph_inputs, load_graph
from mmdeploy_parity.runtimes.rknn.toolkit.model import Arrays
from mmdeploy_parity.samples.arrays import in_order
from mmdeploy_parity.settings import ParitySettings
from mmdeploy_parity.stages.recheck import NOTHING_TRIED, Recheck, begin_repair, fixed_dir, found_causes
from mmdeploy_parity.stages.tensor_export import export_stage
from mmdeploy_parity.stages.tensor_fix import fix_rknn
from mmdeploy_parity.stages.tensor_judge import RknnRun, TensorJudge
from mmdeploy_parity.stages.tensor_samples import check_inputs
from mmdeploy_parity.store.work_dir import WorkDir

_Checked = Optional[tuple[TensorJudge, RknnRun]]


@dataclass(frozen=True)
class ModuleCheck:
    """The arguments of `mmdeploy_parity.api.check_module` that say what to check."""

    module: torch.nn.Module
    samples: Any
    onnx_file: Path | None
    rknn: str | Path | Mapping[str, Any] | None
    fed: Any
    hardware: Board
    budget: Budget | None = None

    def run(self, run: Run, settings: ParitySettings) -> None:
        """Check, and repair if there is a budget for that."""
        folder = fixed_dir(run.folder.path, filter(None, [self.onnx_file])) if self.budget else None
        with evaluating(self.module):
            checked = self._check(run, settings)
            if self.budget and folder and (result := begin_repair(run)):
                self._fix(result, run, settings, checked, folder, self.budget)

    def _fix(
        self,
        result: RepairResult,
        run: Run,
        settings: ParitySettings,
        checked: _Checked,
        folder: WorkDir,
        budget: Budget,
    ) -> None:
        report, exported = run.report, found_causes(run.report.stages[:1])
        result.reason = NOTHING_TRIED
        if exported and self.onnx_file and not budget.exhausted:
            recheck = Recheck(run)
            folder.private.mkdir(parents=True, exist_ok=True)
            with budget.spending():
                checked = replace(self, hardware=Board())._check(recheck, settings, folder.path / self.onnx_file.name)
            report, result.stages = recheck.report, list(recheck.report.stages)
            result.reason = next((s for s in report.stages if s.verdict != 'pass'), report.stages[-1]).reason
            result.model_files = [file for stage in report.stages[::-1] for file in stage.model_files]
        result.verdict, result.remaining = report.verdict, found_causes(report.stages, 'suspected')
        if checked and report.verdict != 'pass' and report.stages[0].verdict == 'pass':
            result.stages = result.stages[:1]
            fix_rknn(result, *checked, report.stages[1:], folder, budget)
        if report is not run.report and report.stages[0].verdict == 'pass':
            result.applied = [*exported, *result.applied]
        for cause in result.remaining:
            result.reasons.setdefault(
                cause, 'A fresh export has it too.' if cause in exported else 'It was not repaired.'
            )

    def _check(self, run: Run, settings: ParitySettings, fresh: Path | None = None) -> _Checked:
        """Check the user's export or else ours. With ``fresh``, export there in the form of the user's."""
        run.expect(['torch2onnx', 'onnx2rknn'] if self.rknn else ['torch2onnx'])
        given = _as_list(self.samples, 'samples')
        names = self._input_names(given[0])
        arguments = [_as_arrays(sample, names, f'sample {number}') for number, sample in enumerate(given)]
        # NumPy makes float64 by default, and no model here takes it.
        arguments = [[a.astype(np.float32) if a.dtype == np.float64 else a for a in row] for row in arguments]
        labels = [f'sample {number}' for number in range(len(given))]
        reference = [self._call(*pair) for pair in run.terminal.track([*zip(labels, arguments)], 'Running PyTorch')]
        file = fresh or self.onnx_file or run.folder.path / 'run' / 'model.onnx'
        if file != self.onnx_file:
            like = load_graph(self.onnx_file, weights=False) if self.onnx_file else None
            with run.terminal.step('Exporting the model'):
                export_module(self.module, arguments[0], names, len(reference[0]), file, like)
        run.depend_on('ONNX model', file)
        model = load_model(run, file, self.rknn) if self.rknn else None
        engine = OnnxEngine(file)
        # The exporter drops an input that the model does not use.
        inputs = [_pick(row, names, [meta.name for meta in engine.inputs]) for row in arguments]
        for label, row in zip(labels, inputs):
            _check_shapes(label, row, engine)
        judge = TensorJudge(run, settings, labels, engine.output_names, reference)
        calls = [(lambda _, row=row: run_module(self.module, row), fed) for row, fed in zip(arguments, inputs)]
        traced = TracedModel(self.module, load_graph(file), calls)
        result, judge = export_stage(judge, traced, list(map(engine, inputs)))
        result.model_files = [str(file)]
        run.finish('torch2onnx', [result])
        if model is None:
            return None
        if not {*model.input_names} <= {*names} or not {*model.output_names} <= {*engine.output_names}:
            raise InputError('load_onnx cuts the model at inner tensors. Use the tensors command for such a part.')
        picked = [_pick(row, names, model.input_names) for row in arguments]
        samples = TensorSamples(labels, [check_inputs(*pair, model.ports) for pair in zip(labels, picked)])
        if self.fed is not None:
            rows = enumerate(_as_list(self.fed, 'fed'))
            samples = replace(samples, fed=[_as_arrays(row, model.input_names, f'fed[{n}]') for n, row in rows])
        expected = judge.reference
        if len(expected[0]) == len(engine.output_names):
            expected = [_pick(row, engine.output_names, model.output_names) for row in expected]
        modules = dict(self.module.named_modules()).keys()
        shipped = fresh.with_suffix('.rknn') if fresh else None
        return check_rknn(run, settings, model, samples, self.hardware, expected, modules, shipped)

    def _input_names(self, sample: Any) -> list[str]:
        if self.onnx_file:
            return [value.name for value in graph_inputs(load_graph(self.onnx_file, weights=False))]
        count, names = len(sample) if isinstance(sample, (Mapping, list, tuple)) else 1, argument_names(self.module)
        return [*names, *(f'input_{index}' for index in range(len(names), count))][:count]

    def _call(self, label: str, arguments: Arrays) -> list[np.ndarray]:
        try:
            return run_module(self.module, arguments)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(f'The module cannot run on {label}: {describe(error)}') from error


def _as_list(samples: Any, name: str) -> list:
    if isinstance(samples, (torch.Tensor, np.ndarray, Mapping)):
        return [samples]
    rows = list(samples) if isinstance(samples, Iterable) and not isinstance(samples, str) else []
    if not rows:
        raise InputError(f'{name} must be a list of samples, each a tensor, a tuple of them, or a dict by input name.')
    return rows


def _as_arrays(sample: Any, names: Sequence[str], label: str) -> list[np.ndarray]:
    if isinstance(sample, Mapping):
        return in_order({key: as_array(value) for key, value in sample.items()}, names, label)
    arrays = [as_array(value) for value in (sample if isinstance(sample, (list, tuple)) else [sample])]
    if len(arrays) != len(names):
        raise InputError(f'{label} has {len(arrays)} tensors, but the model takes {list(names)}.')
    return arrays


def _pick(arrays: Arrays, names: Sequence[str], wanted: Sequence[str]) -> list[np.ndarray]:
    return [arrays[list(names).index(name)] for name in wanted]


def _check_shapes(label: str, inputs: Arrays, engine: OnnxEngine) -> None:
    for meta, array in zip(engine.inputs, inputs):
        fixed = [(ours, theirs) for ours, theirs in zip(array.shape, meta.shape) if isinstance(theirs, int)]
        if meta.shape and (array.ndim != len(meta.shape) or any(ours != theirs for ours, theirs in fixed)):
            raise InputError(
                f'{label}: {meta.name} has the shape {list(array.shape)}, but the ONNX model takes {meta.shape}. '
                'Give samples of that shape, or an ONNX file with dynamic axes.'
            )
