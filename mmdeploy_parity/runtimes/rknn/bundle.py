"""Hand a model and its inputs to a board. Nothing here talks to a device."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.results.explanation import Attachment
from mmdeploy_parity.runners.engine import Arrays
from mmdeploy_parity.runtimes.recorded import BUILD_FILE, inputs_digest
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.store.folder import can_write
from mmdeploy_parity.store.owner import InputFiles, OwnedFolder

_SCRIPT = Path(__file__).with_name('run_on_board.py')
_NAMES = (_SCRIPT.name, 'model.rknn', 'manifest.json')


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
        for name, original in zip(_NAMES, (_SCRIPT, rknn_file)):
            with files.writing(name) as partial:
                shutil.copyfile(original, partial)
        samples = []
        for number, (name, arrays) in enumerate(zip(names, fed)):
            inputs = []
            for position, (port, array) in enumerate(zip(model.ports, map(_compact, arrays))):
                file = f'inputs/{number}_{position}.bin'
                with files.writing(file) as partial:
                    array.tofile(partial)
                inputs.append(dict(name=port.name, file=file, dtype=array.dtype.name, shape=port.fed_shape))
            samples.append(dict(name=name, sha256=inputs_digest(arrays).hex(), inputs=inputs))
        manifest = dict(
            target_platform=model.build.config['target_platform'],
            build_sha256=model.digest(),
            inference=model.inference_options,
            outputs=model.output_names,
            samples=samples,
        )
        files.write_text(BUILD_FILE, f'{manifest["build_sha256"]}\n')
        files.write_text('manifest.json', json.dumps(manifest, indent=1) + '\n')
        steps = f'Copy {files.path} to the board, and run run_on_board.py there.'
        return Attachment(
            title='Board bundle', text=f'{steps}\nBring its folder "outputs" back as the recorded outputs.'
        )


def _compact(array: np.ndarray) -> np.ndarray:
    """Store pixels as the bytes that an application would pass."""
    are_pixels = array.ndim == 4 and array.dtype.kind == 'f' and np.array_equal(array, np.clip(np.rint(array), 0, 255))
    return array.astype(np.uint8) if are_pixels else array


def _unrecorded_files(folder: Path) -> list[str]:
    """Name the files of a bundle that has no ledger, because it was copied or is from the first release."""
    if not (folder / _SCRIPT.name).is_file():
        return []
    inputs = [file.name for file in folder.glob('inputs/*.bin') if re.fullmatch(r'\d+_\d+', file.stem)]
    return [*_NAMES, BUILD_FILE, *(f'inputs/{name}' for name in inputs)]
