"""The files of a repaired RKNN build: its model and settings, the script that rebuilds it, and the other builds."""

from __future__ import annotations

import json
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import onnx

from mmdeploy_parity.check.calibration import copy_calibration, write_dataset_list
from mmdeploy_parity.models.onnx import load_graph
from mmdeploy_parity.results.loss import harmed_share
from mmdeploy_parity.results.report import BuildOption, RepairResult
from mmdeploy_parity.runtimes.rknn import convert_script
from mmdeploy_parity.runtimes.rknn.record import save_owned_record
from mmdeploy_parity.runtimes.rknn.repair.edits import settings_of
from mmdeploy_parity.runtimes.rknn.repair.int8.choice import Choice, as_option
from mmdeploy_parity.runtimes.rknn.repair.int8.trials import Trial
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.hybrid import PlanEdits
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.settings import read_build
from mmdeploy_parity.store.fixed_dir import FixedDir

SETTINGS = 'rknn.json'
_TAIL, _DECODER, _OTHERS = 'tail.onnx', 'decode.py', 'builds'

_NO_BOARD = 'Any of these builds on a board. Their graphs were run only in the simulator.'
_DECODER_TEXT = '''"""Turn the outputs of the RKNN model, which ends at the heads, into those of the original model."""

from pathlib import Path

import numpy as np
import onnxruntime

_TAIL = onnxruntime.InferenceSession(str(Path(__file__).with_name('tail.onnx')))


def original_outputs(outputs):
    """Take the list that rknn.inference returns."""
    heads = zip(_TAIL.get_inputs(), outputs)
    return _TAIL.run(None, {head.name: np.float32(array).reshape(head.shape) for head, array in heads})
'''
JOINING_CODE = (
    'from decode import original_outputs  # decode.py lies beside the model\noutputs = original_outputs(outputs)'
)


def save_calibration(build: RknnBuild, folder: FixedDir, name: str = 'calibration') -> Path | None:
    """Copy an int8 build's calibration data, and return its list."""
    if not build.quantises:
        return None
    return write_dataset_list(copy_calibration(build.calibration, folder, name), folder, name)


def save_build(build: RknnBuild, folder: FixedDir, onnx_name: str, dataset: Path | None) -> Path:
    """Write the ONNX model and its settings, which are complete with the calibration list. Return the settings."""
    place = PurePosixPath(onnx_name).parent
    with folder.writing(onnx_name) as file:
        onnx.save(load_graph(build.onnx_file), str(file))
    if build.host_tail:
        with folder.writing(str(place / _TAIL)) as file:
            onnx.save(RknnModel(build).tail, str(file))
        folder.write_text(str(place / _DECODER), _DECODER_TEXT)
    settings = settings_of(build)
    if dataset:
        settings['build']['dataset'] = Path(os.path.relpath(dataset, folder.path / place)).as_posix()
    return folder.write_text(str(place / SETTINGS), json.dumps(settings, indent=2) + '\n')


def _save_script(build: RknnBuild, edits: PlanEdits, folder: FixedDir, dataset: Path | None) -> Path:
    """Write convert.py beside a build's ONNX file, which lies in the folder."""
    place = build.onnx_file.parent
    name = (place / convert_script.NAME).relative_to(folder.path).as_posix()
    return folder.write_text(name, convert_script.convert_script(build, edits, place, dataset))


def _save_other_builds(choice: Choice, folder: FixedDir) -> dict[Trial, Path]:
    """Give each build that was not chosen, and does not fail, a folder. They share their calibration data."""
    places: dict[Trial, Path] = {}
    shared = None
    for trial in choice.trials:
        if trial is choice.chosen or trial.judgement.fails:
            continue
        build, place = trial.candidate.edited.build, f'{_OTHERS}/{re.sub(r"[ ,]+", "_", trial.candidate.name)}'
        shared = shared or save_calibration(build, folder, f'{_OTHERS}/calibration')
        dataset = shared if build.quantises else None
        places[trial] = save_build(build, folder, f'{place}/model.onnx', dataset).parent
        saved = read_build(places[trial] / SETTINGS, places[trial] / 'model.onnx')
        _save_script(saved, trial.edits, folder, dataset)
        with folder.writing(f'{place}/model.rknn') as file:
            shutil.copyfile(trial.file, file)
        save_owned_record(folder, f'{place}/model.rknn', saved)
    return places


@dataclass
class Handover:
    """What goes with the build that ships.

    Attributes:
        choice: The builds that it was chosen from, if int8 was searched.
    """

    choice: Choice | None = None
    _script: Path | None = None
    _places: dict[Trial, Path] = field(default_factory=dict)

    def save(self, build: RknnBuild, edits: PlanEdits, folder: FixedDir, dataset: Path | None) -> None:
        """Write convert.py for a build whose files lie in the folder, and the other builds."""
        self._script = _save_script(build, edits, folder, dataset)
        if self.choice:
            self._places = {self.choice.chosen: folder.path, **_save_other_builds(self.choice, folder)}

    def describe(self, result: RepairResult) -> None:
        if self._script is None or not self._script.exists():
            return
        result.convert_script = str(self._script)
        if self.choice:
            result.choice, result.not_checked = self.choice.reason, [*result.not_checked, _NO_BOARD]
            result.builds = [self._option(trial, self.choice, result) for trial in self.choice.trials]

    def _option(self, trial: Trial, choice: Choice, result: RepairResult) -> BuildOption:
        """The figures of the chosen build are those of its recheck."""
        option = as_option(trial)
        option.chosen = trial is choice.chosen
        option.folder = str(self._places[trial]) if trial in self._places else None
        recheck = next((stage for stage in result.stages if stage.after == 'onnx2rknn'), None)
        if option.chosen and recheck:
            option.verdict, option.loss = recheck.verdict, harmed_share(recheck.summary)
        return option
