"""The repair of a plain module: a fresh export in the place of the user's, and then the repair of its build."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.drivers.module import OWN_EXPORT, ModuleCheck
from mmdeploy_parity.drivers.repair.loop import Conversion, Repairing, found_causes
from mmdeploy_parity.drivers.repair.settings import SettingsConversion
from mmdeploy_parity.drivers.simulate import Simulation
from mmdeploy_parity.explain.causes.base import Cause, MendedByExporting
from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.explain.causes.frozen import MendedByAnotherExport
from mmdeploy_parity.models.module import OPSET, Exporter, ExportError
from mmdeploy_parity.models.onnx import load_graph
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.results.report import ConfigChange, RepairResult, Report, StageResult
from mmdeploy_parity.store.fixed_dir import FixedDir

# Each of these changed what an operator can express: Resize at 11, Softmax at 13, RoiAlign at 16.
_OPSETS = (11, 13, OPSET)
# These bring further operators, such as Col2Im at 18 and AffineGrid at 20. The RKNN toolkit takes up to 19.
_LATER_OPSETS = (18, 19, 20)


class ModuleConversion(Conversion):
    """Checks a module, and then repairs its export and its build."""

    def __init__(self, check: ModuleCheck, run: Run):
        self.causes, self.reasons = [], {}
        self._check = check
        self._of_export: list[str] = []
        self._fresh_export: StageResult | None = None
        self._build: SettingsConversion | None = None
        self._repairs_build = self._recalibrates = False
        self._simulation: Simulation | None = None
        self._crash: ExportError | None = None
        self._has_exported = not check.onnx_file
        try:
            self._simulation = check.check(run)
        except ExportError as error:
            if not error.blames_opset:
                raise
            self._crash, run.report.error = error, run.explain_error(error)
        graph = load_graph(check.onnx_file, weights=False) if check.onnx_file else None
        self._first = self._exporter = Exporter.of(graph)

    def propose(self, latest: Report, repair: Repairing) -> bool:
        if not latest.stages:
            is_opset = self._crash is not None and self._crash.blames_opset
            return is_opset and self._raise_opset((*_OPSETS, *_LATER_OPSETS))
        exported = self._fresh_export or repair.run.report.stages[0]
        if self._calls_for_calibration(exported) or self._calls_for_export(exported):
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
            return
        name, self._crash = (self._check.onnx_file or Path(OWN_EXPORT)).name, None
        try:
            if self._recalibrates and self._check.onnx_file:
                self._simulation = self._check.check_recalibrated(recheck, folder, self._check.onnx_file)
            else:
                self._simulation = self._check.check_fresh_export(recheck, folder, name, self._exporter)
        except ExportError as error:
            self._crash = error
            raise
        self._fresh_export = recheck.report.stages[0]

    def describe(self, result: RepairResult) -> None:
        changes = _changes(self._first, self._exporter)
        result.changes += [change for change, _ in changes]
        if changes:
            text = ' '.join(sentence for _, sentence in changes)
            result.attachments.append(Attachment(title='Changes to the export', text=text))
        if self._recalibrates:
            text = 'A fresh export is quantised with the settings that your file shows, on every other sample.'
            result.attachments.append(Attachment(title='Changes to the calibration', text=text))
        if self._build and self._repairs_build:
            self._build.describe(result)

    def _calls_for_calibration(self, exported: StageResult) -> bool:
        """Take on quantising again, for a file that ONNX Runtime has quantised."""
        faults = [cause for cause in map(find_cause, found_causes([exported])) if cause.family == 'calibration']
        if self._recalibrates or not faults:
            return False
        self._recalibrates = True
        return self._take_on(faults)

    def _calls_for_export(self, exported: StageResult) -> bool:
        """Take on a fresh export: one that keeps what a trace has frozen, a plain one, or one with a higher opset."""
        found = list(map(find_cause, found_causes([exported], 'suspected')))
        mended = [cause for cause in found if isinstance(cause, MendedByExporting)]
        frozen = [cause for cause in found if isinstance(cause, MendedByAnotherExport)]
        cure = self._check.stream.cure
        if frozen and cure and cure != self._exporter:
            self._exporter = cure
            return self._take_on([*mended, *frozen])
        # A file that departs at a known place may be older than the model, which a fresh export shows.
        may_be_stale = exported.unexplained and any(layer.departs for layer in exported.layers)
        if (mended or may_be_stale) and not self._has_exported:
            return self._take_on(mended)
        return any(cause.family == 'operator' for cause in mended) and self._raise_opset(_OPSETS)

    def _take_on(self, causes: Sequence[Cause]) -> bool:
        self._of_export = self.causes = list(dict.fromkeys([*self._of_export, *(cause.id for cause in causes)]))
        self._has_exported = True
        return True

    def _raise_opset(self, opsets: Sequence[int]) -> bool:
        """Take on the next higher opset, and return whether there is one."""
        higher = [opset for opset in opsets if opset > self._exporter.opset]
        if higher:
            self._exporter = replace(self._exporter, opset=higher[0])
        return bool(higher)

    def _give_reasons(self, latest: Report) -> None:
        for cause in map(find_cause, found_causes(latest.stages)):
            is_stubborn = isinstance(cause, MendedByExporting)
            self.reasons[cause.id] = (
                'A fresh export has it too.' if is_stubborn else f'It lies in your code. {cause.advice}'
            )


def _changes(before: Exporter, after: Exporter) -> list[tuple[ConfigChange, str]]:
    """Return each difference between two ways of exporting, with a sentence that says it."""
    scripted = ', '.join(path or 'the whole model' for path in after.scripted)
    sentences = dict(
        opset=f'The model is exported with opset_version={after.opset}, not {before.opset}.',
        dynamo=f'The model is exported with dynamo={after.dynamo}.',
        scripted=f'torch.jit.script compiles {scripted} first, so the file may have If and Loop nodes.',
        keeps_writes='Each write to a view is exported as a ScatterElements into its base.',
    )
    changes = []
    for field, sentence in sentences.items():
        old, new = repr(getattr(before, field)), repr(getattr(after, field))
        if old != new:
            key = 'opset_version' if field == 'opset' else field
            changes.append((ConfigChange(file='export', key=key, before=old, after=new), sentence))
    return changes
