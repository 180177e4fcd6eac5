"""Hand a model and its inputs to a board. Nothing here talks to a device."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.runtimes.dumps import ATTRIBUTES_FILE
from mmdeploy_parity.runtimes.recorded import BUILD_FILE, inputs_digest
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.saved_file import output_attributes
from mmdeploy_parity.store.folder import can_write
from mmdeploy_parity.store.owner import InputFiles, OwnedFolder

_SCRIPT = Path(__file__).with_name('run_on_board.py')
_NAMES = (_SCRIPT.name, 'model.rknn', 'manifest.json')
# rknn-toolkit-lite2 does not run on these, and their C API has no rknn_outputs_get.
_NATIVE_ONLY = ('rv1103', 'rv1103b', 'rv1106', 'rv1106b', 'rk2118')


class Bundle:
    """A folder for a bundle. Raises `InputError` at once if writing it would cost the user a file."""

    def __init__(self, folder: Path, inputs: InputFiles):
        is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
        self._files = OwnedFolder(folder, folder / '.written', inputs, _unrecorded_files)
        if not is_free and not self._files.ledger.is_file() and not self._files.own_files():
            raise InputError(f'{folder} is neither empty nor an earlier bundle. Choose another folder for the bundle.')
        if not can_write(folder):
            raise InputError(f'Cannot write to {folder}. Choose another folder for the bundle.')
        inputs.protect(folder / name for name in self._files.own_files())
        self._files.require_free([*_NAMES, BUILD_FILE])

    def write(self, rknn_file: Path, model: RknnModel, names: Sequence[str], fed: Sequence[Arrays]) -> Attachment:
        """Write the model, its inputs as raw files that C can read too, and the script that runs them."""
        files = self._files
        files.clear()
        platform = model.build.config['target_platform']
        runs_python = str(platform).lower() not in _NATIVE_ONLY
        originals = {_SCRIPT.name: _SCRIPT} if runs_python else {}
        for name, original in {**originals, 'model.rknn': rknn_file}.items():
            with files.writing(name) as partial:
                shutil.copyfile(original, partial)
        samples = []
        for number, (name, arrays) in enumerate(zip(names, fed)):
            inputs = []
            for position, (port, array) in enumerate(zip(model.calibration_ports, _for_a_chip(model, arrays))):
                file = f'inputs/{number}_{position}.bin'
                with files.writing(file) as partial:
                    array.tofile(partial)
                layout = 'NHWC' if port.channels_last else 'UNDEFINED'
                inputs.append(dict(name=port.name, file=file, dtype=array.dtype.name, shape=port.fed_shape, fmt=layout))
            samples.append(dict(name=name, sha256=inputs_digest(arrays).hex(), inputs=inputs))
        manifest = dict(
            target_platform=platform,
            build_sha256=model.digest(),
            inference=dict(data_format=['nhwc' if port.channels_last else 'nchw' for port in model.calibration_ports]),
            outputs=model.output_names,
            output_attributes=output_attributes(rknn_file, model.output_names),
            samples=samples,
        )
        files.write_text(BUILD_FILE, f'{manifest["build_sha256"]}\n')
        files.write_text('manifest.json', json.dumps(manifest, indent=1) + '\n')
        return Attachment(title='Board bundle', text=self._instructions(model, runs_python=runs_python))

    def _instructions(self, model: RknnModel, *, runs_python: bool) -> str:
        lines = [
            f'Copy {self._files.path} to the board, and run run_on_board.py there.',
            'Bring its folder "outputs" back as the recorded outputs.',
        ]
        if not runs_python:
            lines = [
                f'Copy {self._files.path} to the board. This chip has no Python runtime, so run its inputs from C.',
                f'Save the native outputs as <sample>_<output>.bin, with an {ATTRIBUTES_FILE}: see docs/board.md.',
            ]
        if any(port.passes_through for port in model.ports):
            lines.append(
                "Feed them without pass_through, with which a chip takes only the model's own type and layout."
            )
        return '\n'.join(lines)


def _for_a_chip(model: RknnModel, fed: Arrays) -> list[np.ndarray]:
    """Return the same inputs in the form that every runtime takes: NHWC, and left to it to normalise and convert."""
    arrays = []
    for port, plain, array in zip(model.ports, model.calibration_ports, fed):
        raw = plain.denormalise(port.read(array)) if port.passes_through else port.read(array)
        arrays.append(_compact(plain.feed(raw)))
    return arrays


def _compact(array: np.ndarray) -> np.ndarray:
    """Store pixels as the bytes that an application would pass."""
    are_pixels = array.ndim == 4 and array.dtype.kind == 'f' and np.array_equal(array, np.clip(np.rint(array), 0, 255))
    return array.astype(np.uint8) if are_pixels else array


def _unrecorded_files(folder: Path) -> list[str]:
    """Name the files of a bundle that has no ledger, because it was copied or is from the first release."""
    if not (folder / _SCRIPT.name).is_file() and not all(
        (folder / name).is_file() for name in (BUILD_FILE, *_NAMES[1:])
    ):
        return []
    inputs = [file.name for file in folder.glob('inputs/*.bin') if re.fullmatch(r'\d+_\d+', file.stem)]
    return [*_NAMES, BUILD_FILE, *(f'inputs/{name}' for name in inputs)]
