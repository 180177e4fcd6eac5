"""The repair of a plain module: a fresh export in the place of the user's, and then the repair of its build."""

from __future__ import annotations

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.drivers.module import ModuleCheck
from mmdeploy_parity.drivers.repair.loop import Conversion, Repairing, found_causes
from mmdeploy_parity.drivers.repair.settings import SettingsConversion
from mmdeploy_parity.drivers.simulate import Simulation
from mmdeploy_parity.explain.causes.base import MendedByExporting
from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.models.module import OPSET
from mmdeploy_parity.models.onnx import load_graph, opset_of
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.results.report import ConfigChange, RepairResult, Report, StageResult
from mmdeploy_parity.store.fixed_dir import FixedDir

# Each of these changed what an operator can express: Resize at 11, Softmax at 13, RoiAlign at 16.
_OPSETS = (11, 13, OPSET)


class ModuleConversion(Conversion):
    def __init__(self, check: ModuleCheck, simulation: Simulation | None):
        self.causes, self.reasons = [], {}
        self._check = check
        self._simulation = simulation
        self._of_export: list[str] = []
        self._fresh_export: StageResult | None = None
        self._first_opset = opset_of(load_graph(check.onnx_file, weights=False)) if check.onnx_file else OPSET
        self._raised_opset: int | None = None
        self._build: SettingsConversion | None = None
        self._repairs_build = False

    def propose(self, latest: Report, repair: Repairing) -> bool:
        if not latest.stages:
            return False
        exported = self._fresh_export or repair.run.report.stages[0]
        if self._calls_for_export(exported):
            return True
        if exported.verdict == 'fail' or self._simulation is None:
            self._give_reasons(latest)
            return False
        self._build = self._build or SettingsConversion(self._simulation)
        has_news = self._build.propose(latest, repair)
        self._repairs_build |= has_news
        self.causes = [*self._of_export, *self._build.causes]
        self.reasons.update(self._build.reasons)
        return has_news

    def save_and_check(self, recheck: Run, folder: FixedDir) -> None:
        if self._build:
            recheck.report.stages += filter(None, [self._fresh_export])
            self._build.save_and_check(recheck, folder)
        elif file := self._check.onnx_file:
            self._simulation = self._check.check_fresh_export(recheck, folder, file.name, self._raised_opset)
            self._fresh_export = recheck.report.stages[0]

    def describe(self, result: RepairResult) -> None:
        if self._raised_opset:
            before, after = str(self._first_opset), str(self._raised_opset)
            result.changes.append(ConfigChange(file='export', key='opset_version', before=before, after=after))
            text = f'The model is exported with opset_version={after}, not {before}.'
            result.attachments.append(Attachment(title='Changes to the export', text=text))
        if self._build and self._repairs_build:
            self._build.describe(result)

    def _calls_for_export(self, exported: StageResult) -> bool:
        """Take on a first fresh export or, where that has a faulty operator too, one with a higher opset."""
        found = map(find_cause, found_causes([exported], 'suspected'))
        causes = [cause for cause in found if isinstance(cause, MendedByExporting)]
        # A file that departs at a known place may be older than the model, which a fresh export shows.
        may_be_stale = exported.unexplained and any(layer.departs for layer in exported.layers)
        if not ((causes or may_be_stale) and self._check.onnx_file):
            return False
        if self._fresh_export is None:
            self._of_export = self.causes = [cause.id for cause in causes]
            return True
        return any(cause.family == 'operator' for cause in causes) and self._raise_opset()

    def _raise_opset(self) -> bool:
        """Take on the next higher opset, and return whether there is one."""
        higher = [opset for opset in _OPSETS if opset > (self._raised_opset or self._first_opset)]
        if higher:
            self._raised_opset = higher[0]
        return bool(higher)

    def _give_reasons(self, latest: Report) -> None:
        for cause in map(find_cause, found_causes(latest.stages)):
            is_stubborn = isinstance(cause, MendedByExporting)
            self.reasons[cause.id] = (
                'A fresh export has it too.' if is_stubborn else f'It lies in your code. {cause.advice}'
            )
