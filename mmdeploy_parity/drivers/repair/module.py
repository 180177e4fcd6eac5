"""The repair of a plain module: a fresh export in the place of the user's, and then the repair of its build."""

from __future__ import annotations

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.drivers.module import ModuleCheck
from mmdeploy_parity.drivers.repair.loop import Conversion, Repairing, found_causes
from mmdeploy_parity.drivers.repair.settings import SettingsConversion
from mmdeploy_parity.drivers.simulate import Simulation
from mmdeploy_parity.results.report import RepairResult, Report, StageResult
from mmdeploy_parity.store.fixed_dir import FixedDir


class ModuleConversion(Conversion):
    def __init__(self, check: ModuleCheck, simulation: Simulation | None):
        self.causes, self.reasons = [], {}
        self._check = check
        self._simulation = simulation
        self._of_export: list[str] = []
        self._fresh_export: StageResult | None = None
        self._build: SettingsConversion | None = None
        self._repairs_build = False

    def propose(self, latest: Report, repair: Repairing) -> bool:
        if not latest.stages:
            return False
        exported = self._fresh_export or repair.run.report.stages[0]
        if self._check.onnx_file and not self._of_export and found_causes([exported]):
            self._of_export = self.causes = found_causes([exported])
            return True
        if exported.verdict != 'pass':
            self.reasons.update(dict.fromkeys(found_causes([exported]), 'A fresh export has it too.'))
            return False
        if self._simulation is None:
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
        elif self._check.onnx_file:
            self._simulation = self._check.check_fresh_export(recheck, folder, self._check.onnx_file.name)
            self._fresh_export = recheck.report.stages[0]

    def describe(self, result: RepairResult) -> None:
        if self._build and self._repairs_build:
            self._build.describe(result)
