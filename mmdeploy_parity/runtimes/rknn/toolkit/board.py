"""Hand a model to a board, and read back what it recorded there. Nothing here talks to a device."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import write_text
from mmdeploy_parity.runtimes.rknn.toolkit.model import Arrays, RknnModel
from mmdeploy_parity.samples.arrays import in_order, read_arrays
from mmdeploy_parity.store.folder import can_write

RUNTIME = 'recorded'
_SCRIPT = Path(__file__).with_name('run_on_board.py')


def check_bundle_folder(folder: Path) -> None:
    """Refuse a folder in which a bundle would replace the user's files."""
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not is_free and not (folder / _SCRIPT.name).is_file():
        raise InputError(f'{folder} is neither empty nor an earlier bundle. Choose another folder for the bundle.')
    if not can_write(folder):
        raise InputError(f'Cannot write to {folder}. Choose another folder for the bundle.')


def write_bundle(folder: Path, rknn_file: Path, model: RknnModel, names: Sequence[str], fed: Sequence[Arrays]) -> None:
    """Write the model, its inputs as raw files that C can read too, and the script that runs them."""
    (folder / 'inputs').mkdir(parents=True, exist_ok=True)
    shutil.copyfile(_SCRIPT, folder / _SCRIPT.name)
    shutil.copyfile(rknn_file, folder / 'model.rknn')
    samples = []
    for number, (name, arrays) in enumerate(zip(names, fed)):
        inputs = []
        for position, (port, array) in enumerate(zip(model.ports, arrays)):
            file = f'inputs/{number}_{position}.bin'
            _compact(array).tofile(folder / file)
            inputs.append(dict(name=port.name, file=file, dtype=_compact(array).dtype.name, shape=port.fed_shape))
        samples.append(dict(name=name, sha256=_digest(arrays).hex(), inputs=inputs))
    manifest = dict(
        target_platform=model.build.config['target_platform'],
        inference=model.inference_options,
        outputs=model.output_names,
        samples=samples,
    )
    write_text(folder / 'manifest.json', json.dumps(manifest, indent=1) + '\n')


def _compact(array: np.ndarray) -> np.ndarray:
    """Store pixels as the bytes that an application would pass."""
    are_pixels = array.ndim == 4 and array.dtype.kind == 'f' and np.array_equal(array, np.clip(np.rint(array), 0, 255))
    return array.astype(np.uint8) if are_pixels else array


def _digest(arrays: Arrays) -> bytes:
    return hashlib.sha256(b''.join((array.astype(np.float32) + 0).tobytes() for array in arrays)).digest()


def read_recording(folder: Path, fed: Sequence[Arrays], like: Sequence[Arrays], names: Sequence[str]) -> list[Arrays]:
    """Return each sample's recorded outputs, from the bundle's script or from raw dumps.

    Args:
        like: The ONNX model's outputs, which give raw dumps their shapes.
        names: The outputs' names.
    """
    if not folder.is_dir():
        raise InputError(f'The recorded outputs must be a folder, and there is none at {folder}.')
    if (folder / 'outputs').is_dir():
        folder = folder / 'outputs'
    return [_read_sample(folder, number, *pair, names) for number, pair in enumerate(zip(fed, like))]


def _read_sample(folder: Path, number: int, fed: Arrays, like: Arrays, names: Sequence[str]) -> Arrays:
    archive = folder / f'{number}.npz'
    if archive.is_file():
        arrays = read_arrays(archive)
        digest = arrays.pop('inputs_sha256', None)
        if digest is not None and digest.astype(np.uint8).tobytes() != _digest(fed):
            raise InputError(f'{archive} was recorded for other inputs. Give the samples of the bundle, in its order.')
        outputs = in_order(arrays, names, archive)
        # Some releases of the runtime return flat arrays.
        return [a.reshape(b.shape) if a.ndim == 1 and a.size == b.size else a for a, b in zip(outputs, like)]
    dumps = [folder / f'{number}_{position}.bin' for position in range(len(like))]
    for dump in dumps:
        if not dump.is_file():
            raise InputError(f'{folder} has neither {archive.name} nor {dump.name}. Record every sample and output.')
    return list(map(_read_dump, dumps, like))


def _read_dump(file: Path, like: np.ndarray) -> np.ndarray:
    size = file.stat().st_size
    if like.dtype.kind != 'f' and like.itemsize != 4 and size == like.nbytes:
        return np.fromfile(file, like.dtype).reshape(like.shape)
    if size != 4 * like.size:
        raise InputError(
            f'{file} has {size} bytes, but {list(like.shape)} in float32 takes {4 * like.size}. Dump what '
            'rknn_outputs_get returns with want_float = 1.'
        )
    return np.fromfile(file, '<f4').reshape(like.shape)
