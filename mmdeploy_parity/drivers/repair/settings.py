"""The repair of an ONNX model with the user's own toolkit settings. Needs neither torch nor an OpenMMLab package."""

from __future__ import annotations

import json
from pathlib import Path

import onnx

from mmdeploy_parity.check.calibration import copy_calibration, write_dataset_list
from mmdeploy_parity.check.checker import Checker
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.drivers.repair.loop import Conversion, Repairing, found_causes
from mmdeploy_parity.drivers.simulate import Simulation, judge_model
from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.repair.price import latency_ms
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.results.report import ConfigChange, RepairResult, Report
from mmdeploy_parity.runners.onnx import OnnxEngine, load_graph
from mmdeploy_parity.runtimes.rknn.explain.contract import input_contract
from mmdeploy_parity.runtimes.rknn.repair.edits import EditedBuild, settings_of
from mmdeploy_parity.runtimes.rknn.repair.fit import fit_repair, moved_out_of
from mmdeploy_parity.runtimes.rknn.simulated import SimulatedModel
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.client import Worker
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.settings import read_build
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator
from mmdeploy_parity.store.fixed_dir import FixedDir
from mmdeploy_parity.store.spool import Mapped

_SETTINGS = 'rknn.json'


def written_names(onnx_name: str) -> list[str]:
    return [onnx_name, f'{Path(onnx_name).stem}.rknn', _SETTINGS]


class SettingsConversion(Conversion):
    """Repairs the build and the call of one simulation."""

    def __init__(self, simulation: Simulation):
        self.causes, self.reasons = [], {}
        self._simulation = simulation
        self._original = simulation.built.build
        self._build = self._original
        self._edited = EditedBuild(self._original)
        self._fitted: set[str] = set()
        self._has_proposed = False
        self._repaired: SimulatedModel | None = None

    def propose(self, latest: Report, repair: Repairing) -> bool:
        stage, evidence = self._simulation.result, self._simulation.evidence
        if self._has_proposed or evidence is None or stage.verdict != 'fail':
            self._give_reasons(latest)
            return False
        self._has_proposed = True
        # An accepted cause would drown what the other repairs gain, so it is repaired with them.
        found = found_causes([stage], 'accepted')
        self.causes = [cause for cause in found if find_cause(cause).family == 'feed']
        if stage.unexplained or len(found) > len(self.causes):
            python = self._simulation.checker.settings.rknn_python
            with repair.run.terminal.step('Repairing the RKNN model'):
                fit = fit_repair(evidence, found, repair.scratch, repair.budget, may_split=True, python=python)
            if fit and fit[0].edited_build.changes:
                mended, self._fitted = fit
                self._edited = mended.edited_build
                self.causes += mended.repaired
        self._build = moved_out_of(repair.folder.path, self._edited.build, repair.scratch)
        self._give_reasons(latest)
        return bool(self.causes or self._edited.changes)

    def save_and_check(self, recheck: Run, folder: FixedDir) -> None:
        first = self._simulation.checker
        onnx_name, rknn_name, _ = written_names(self._original.onnx_file.name)
        settings_file = _save_build(self._build, folder, onnx_name)
        built = RknnModel(read_build(settings_file, folder.path / onnx_name))
        checker = Checker(first.task, first.samples, recheck, first.settings, fitted=self._fitted)
        with Worker(first.settings.rknn_python) as worker:
            with recheck.terminal.step(f'Building the repaired RKNN model ({built.build.precision})'):
                simulator = Simulator(worker, built.build)
                with folder.writing(rknn_name) as partial:
                    simulator.export(partial)
            files, source = [folder.path / rknn_name], self._simulation.source
            self._repaired = SimulatedModel(built, simulator, files, source, first.settings, join=self._edited.join)
            judge_model(checker, self._repaired, 'onnx2rknn')

    def describe(self, result: RepairResult) -> None:
        repaired, checker = self._repaired, self._simulation.checker
        if repaired is None:
            return
        build = repaired.built.build
        result.model_files = [str(repaired.files[0]), str(build.onnx_file)]
        result.rknn_settings = str(build.onnx_file.with_name(_SETTINGS))
        result.changes = _changed_settings(self._original, build)
        inputs = Mapped(checker.task.feed, checker.samples)
        contract, code = input_contract(repaired.built, inputs, takes_bgr=checker.task.takes_bgr)
        if self._edited.split:
            code.text += f'\n{self._edited.split.calling_code}'
        if self._edited.changes:
            result.attachments.append(Attachment(title='Changes', text='\n'.join(self._edited.changes)))
        result.attachments += [contract, code]
        for stage in result.stages:  # Their calling code lacks the join.
            stage.attachments = [item for item in stage.attachments if item.path]
        result.price.file_bytes = self._simulation.file_bytes, repaired.files[0].stat().st_size
        if build.quantises:
            result.price.layers_out_of_int8 = len(repaired.simulator.kept_in_fp16)
        if self._edited.build.onnx_file != self._original.onnx_file:
            graphs = self._simulation.built.onnx, repaired.built.onnx
            before, after = latency_ms([(OnnxEngine(graph), inputs[0]) for graph in graphs])
            result.price.onnxruntime_latency_ms = before, after

    def _give_reasons(self, latest: Report) -> None:
        for cause in map(find_cause, found_causes(latest.stages, 'suspected')):
            if cause.id not in self.causes:
                self.reasons[cause.id] = f'No repair passed. {cause.advice}' if cause.build_repairs else cause.advice


def _save_build(build: RknnBuild, folder: FixedDir, onnx_name: str) -> Path:
    """Write the ONNX model, the calibration data and the settings, which together are complete."""
    with folder.writing(onnx_name) as partial:
        onnx.save(load_graph(build.onnx_file), str(partial))
    settings = settings_of(build)
    if build.quantises:
        dataset = write_dataset_list(copy_calibration(build.calibration, folder, 'calibration'), folder, 'calibration')
        settings['build']['dataset'] = dataset.relative_to(folder.path).as_posix()
    return folder.write_text(_SETTINGS, json.dumps(settings, indent=2) + '\n')


def _changed_settings(before: RknnBuild, after: RknnBuild) -> list[ConfigChange]:
    old, new = _flattened(before), _flattened(after)
    return [
        ConfigChange(file='RKNN settings', key=key, before=repr(old.get(key)), after=repr(new.get(key)))
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]


def _flattened(build: RknnBuild) -> dict[str, object]:
    return {f'{name}.{key}': value for name, section in settings_of(build).items() for key, value in section.items()}
