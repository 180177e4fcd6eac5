"""The repair of an ONNX model with the user's own toolkit settings. Needs neither torch nor an OpenMMLab package."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx

from mmdeploy_parity.check.checker import Checker
from mmdeploy_parity.check.interfaces import Evidence
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.drivers.repair import handover
from mmdeploy_parity.drivers.repair.loop import Conversion, Repairing, found_causes
from mmdeploy_parity.drivers.repair.programs import keep_programs_open
from mmdeploy_parity.drivers.simulate import Board, Simulation, simulate
from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.explain.causes.graph import OpsetUnsupported
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.models.onnx import OnnxEngine, load_graph, opset_of
from mmdeploy_parity.programs.handout.contract import CONTRACT_TITLE
from mmdeploy_parity.programs.handout.writer import SCRIPT
from mmdeploy_parity.repair.extents import Baseline
from mmdeploy_parity.repair.price import latency_ms
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.results.report import ConfigChange, RepairResult, Report
from mmdeploy_parity.runtimes.rknn import convert_script
from mmdeploy_parity.runtimes.rknn.explain.contract import with_graph_layout
from mmdeploy_parity.runtimes.rknn.explain.normalisation import normalisation_fault, recalibrated
from mmdeploy_parity.runtimes.rknn.opset import with_opset
from mmdeploy_parity.runtimes.rknn.repair.edits import EditedBuild, settings_of
from mmdeploy_parity.runtimes.rknn.repair.fit import fit_repair, moved_out_of, recalibrate
from mmdeploy_parity.runtimes.rknn.simulated import SimulatedModel
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.client import OpsetError, RuleError
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.settings import read_build
from mmdeploy_parity.samples.names import seeded_subset
from mmdeploy_parity.store.fixed_dir import FixedDir
from mmdeploy_parity.store.spool import Mapped

_SAMPLES_FOR_A_PROOF = 8


def written_names(onnx_name: str) -> list[str]:
    return [onnx_name, f'{Path(onnx_name).stem}.rknn', handover.SETTINGS, convert_script.NAME]


class SettingsConversion(Conversion):
    """Repairs the build and the call of one simulation.

    Settings that keep the toolkit from building, or that distort the input, come first and are checked alone: what
    else is wrong shows only then.
    """

    def __init__(self, simulation: Simulation):
        self.causes, self.reasons = [], {}
        self._first = self._latest = simulation
        self._build = simulation.built.build
        self._changes: list[str] = []
        self._files = handover.Handover()
        self._fitted: set[str] = set()
        self._has_fitted = False
        self._has_edited_graph = False

    def propose(self, latest: Report, repair: Repairing) -> bool:
        if latest.error:
            return False
        before = len(self.causes), len(self._changes)
        if evidence := self._latest.evidence:
            self._repair_causes(evidence, repair)
        else:
            self._avoid_crash(repair.scratch)
        self._give_reasons(latest)
        self._build = moved_out_of(repair.folder.path, self._build, repair.scratch)
        return before != (len(self.causes), len(self._changes))

    def save_and_check(self, recheck: Run, folder: FixedDir) -> None:
        first = self._first.checker
        onnx_name, rknn_name, *_ = written_names(self._first.built.build.onnx_file.name)
        dataset = handover.save_calibration(self._build, folder)
        settings_file = handover.save_build(self._build, folder, onnx_name, dataset)
        saved = read_build(settings_file, folder.path / onnx_name)
        built = RknnModel(saved.model_copy(update={'model_input': self._build.model_input}))  # With what was implied.
        recheck.report.class_names = first.run.report.class_names
        checker = Checker(first.task, first.samples, recheck, first.settings, fitted=self._fitted)
        calling = replace(self._first.calling, fed=None, has_judged_feed=False)
        self._latest = simulate(checker, built, self._first.source, calling, Board(), (folder, rknn_name))
        repaired = self._latest.evidence and self._latest.evidence.converted.model
        if isinstance(repaired, SimulatedModel):
            self._files.save(built.build, repaired.simulator.edits, folder, dataset)

    def describe(self, result: RepairResult) -> None:
        keep_programs_open(self._first.checker.run.report, result, self.reasons)
        first, latest = self._first, self._latest
        repaired = latest.evidence and latest.evidence.converted.model
        if latest is first or not isinstance(repaired, SimulatedModel):
            return
        build, checker = repaired.built.build, first.checker
        result.model_files = [str(repaired.files[0]), str(build.onnx_file)]
        result.rknn_settings = str(build.onnx_file.with_name(handover.SETTINGS))
        self._files.describe(result)
        result.changes += _changed_settings(first.built.build, build)
        contract, *codes = repaired.contract(checker.task, checker.samples)
        for code in codes if build.host_tail else []:
            code.text += f'\n{handover.JOINING_CODE}'
        if self._changes:
            result.attachments.append(Attachment(title='Changes', text='\n'.join(self._changes)))
        handed = [item for item in latest.result.attachments if item.title in (CONTRACT_TITLE, SCRIPT)]
        result.attachments += [contract, *codes, *handed]
        for stage in result.stages:  # Their calling code lacks the join.
            stage.attachments = [item for item in stage.attachments if item.path and item not in handed]
        self._describe_price(result, repaired)

    def _describe_price(self, result: RepairResult, repaired: SimulatedModel) -> None:
        first, latest, checker = self._first, self._latest, self._first.checker
        if first.file_bytes:
            result.price.file_bytes = first.file_bytes, latest.file_bytes
        if repaired.built.build.quantises:
            result.price.layers_out_of_int8 = len(repaired.simulator.edits.fp16)
        if self._has_edited_graph:
            inputs = checker.task.feed(checker.samples[0])
            before, after = latency_ms([(OnnxEngine(model.whole), inputs) for model in (first.built, repaired.built)])
            result.price.onnxruntime_latency_ms = before, after

    def _avoid_crash(self, scratch: Path) -> None:
        crash, disabled = self._latest.crash, list(self._build.config.get('disable_rules') or [])
        if isinstance(crash, OpsetError) and OpsetUnsupported.id not in self.causes:
            self._lower_opset(crash.highest, scratch)
        elif isinstance(crash, RuleError) and (rules := [rule for rule in crash.rules if rule not in disabled]):
            self._build = self._build.with_config(disable_rules=[*disabled, *rules])
            self._changes.append(f'The toolkit crashed in {", ".join(rules)}, which disable_rules now switches off.')

    def _lower_opset(self, opset: int, scratch: Path) -> None:
        checker, built = self._first.checker, self._latest.built
        file = Path(tempfile.mkdtemp(dir=scratch), 'model.onnx')
        onnx.save(with_opset(load_graph(self._build.onnx_file), opset), str(file))
        lowered = self._build.model_copy(update={'onnx_file': file})
        rows = map(checker.task.feed, seeded_subset(checker.samples, _SAMPLES_FOR_A_PROOF))
        samples = [dict(zip(built.input_names, row)) for row in rows]
        if not Baseline(built.whole, samples).matches(RknnModel(lowered).whole):
            self.reasons[OpsetUnsupported.id] = (
                f'The file needs an operator that opset {opset} lacks. Export it again with opset {opset} or lower.'
            )
            return
        self._build = lowered
        self.causes.append(OpsetUnsupported.id)
        self._changes.append(
            f'Lowered the opset from {opset_of(built.onnx)} to {opset}. In ONNX Runtime the outputs stay the same on '
            f'{plural(len(samples), "sample")}.'
        )

    def _repair_causes(self, evidence: Evidence, repair: Repairing) -> None:
        stage = self._latest.result
        # An accepted cause would drown what the other repairs gain, so it is repaired with them.
        found = found_causes([stage], 'accepted')
        new = [cause for cause in found if cause not in self.causes]
        of_call = [cause for cause in new if find_cause(cause).family == 'feed']
        self.causes += of_call
        if of_call and self._correct_settings(evidence, repair.scratch):
            return
        of_build = [cause for cause in new if cause not in of_call]
        if not stage.has_gap and of_build:
            self._recalibrate(evidence, of_build, repair.scratch)
        elif not self._has_fitted and (stage.unexplained or stage.leans_to_fail or of_build):
            self._fit(evidence, found, repair)

    def _correct_settings(self, evidence: Evidence, scratch: Path) -> bool:
        """Change the settings so that the application's arrays are right as they are, and tell whether any changed."""
        model, task, before = evidence.converted.model, evidence.task, len(self._changes)
        if not isinstance(model, SimulatedModel):
            return False
        built = model.built
        inputs, fed = Mapped(task.feed, evidence.samples), Mapped(partial(model.feed, task), evidence.samples)
        if fault := normalisation_fault(built.at(inputs[0]), inputs, fed):
            built = RknnModel(recalibrated(fault.corrected, built, inputs, scratch))
            self._changes.append(fault.change.advice)
        build = with_graph_layout(built)
        if build != built.build:
            self._changes.append(f'In the settings, set data_format={build.inference["data_format"]!r}.')
        self._build = build
        return len(self._changes) > before

    def _recalibrate(self, evidence: Evidence, warned: list[str], scratch: Path) -> None:
        made = recalibrate(evidence, warned, scratch)
        if made and made[0].changes:
            self._take(*made)
            self.causes += warned

    def _fit(self, evidence: Evidence, found: list[str], repair: Repairing) -> None:
        python = self._first.checker.settings.rknn_python
        with repair.run.terminal.step('Repairing the RKNN model'):
            fit = fit_repair(
                evidence,
                found,
                repair.scratch,
                repair.budget,
                doomed=repair.folder.path,
                may_cut=True,
                python=python,
                progress=Progress(repair.run.terminal),
            )
        # A build whose calibration is mended may still need the search within int8.
        self._has_fitted = not (fit and fit.passes and fit.edited.build.quantises) or fit.choice is not None
        if fit and fit.edited.changes:
            self._has_edited_graph |= fit.edited.has_new_graph
            self._files.choice = fit.choice
            self._take(fit.edited, fit.fitted)
            self.causes += [cause for cause in fit.repaired if cause not in self.causes]

    def _take(self, edited: EditedBuild, fitted: set[str]) -> None:
        self._build = edited.build
        self._changes += edited.changes
        self._fitted |= fitted

    def _give_reasons(self, latest: Report) -> None:
        for cause in map(find_cause, found_causes(latest.stages, 'suspected')):
            if cause.id not in self.causes:
                self.reasons[cause.id] = f'No repair passed. {cause.advice}' if cause.build_repairs else cause.advice


def _changed_settings(before: RknnBuild, after: RknnBuild) -> list[ConfigChange]:
    old, new = _flattened(before), _flattened(after)
    return [
        ConfigChange(file='RKNN settings', key=key, before=repr(old.get(key)), after=repr(new.get(key)))
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]


def _flattened(build: RknnBuild) -> dict[str, object]:
    return {f'{name}.{key}': value for name, section in settings_of(build).items() for key, value in section.items()}
