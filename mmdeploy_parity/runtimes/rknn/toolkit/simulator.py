"""Build an RKNN model and run it in the toolkit's simulator."""

from __future__ import annotations

import ctypes
import hashlib
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import yaml

from mmdeploy_parity.errors import InputError, MalformedOutputError, ToolkitError
from mmdeploy_parity.files import absolute, file_digest, replacing
from mmdeploy_parity.runtimes.rknn.toolkit.build import PLATFORMS, RknnBuild, check_platform
from mmdeploy_parity.runtimes.rknn.toolkit.client import BUILD_SECONDS, Worker
from mmdeploy_parity.runtimes.rknn.toolkit.hybrid import PlanEdits, edit_plan
from mmdeploy_parity.store.spool import SpoolByName

RUNTIME = 'rknn-simulator'
_HYBRID_SUFFIX = '.quantization.cfg'
_MOST_REMEMBERED = 600


def check_config(worker: Worker, config: dict, *, quantises: bool) -> None:
    """Find out, before any slow work, whether the toolkit takes these arguments of ``config``."""
    platform = config.get('target_platform')
    check_platform(platform, quantises=quantises)
    try:
        worker.call('configure', config=config)
    except ToolkitError as error:
        if 'failed in' not in str(error):
            raise
        choices = '' if str(platform).lower() in PLATFORMS else f' The chips are: {", ".join(PLATFORMS)}.'
        raise InputError(f'{error}{choices}') from error


class Simulator:
    """The live build. A saved ``.rknn`` file cannot be simulated, so export from here what is to be judged.

    A worker holds one build at a time: a new `Simulator` on it ends the one before.

    Args:
        plan: The user's own plan of hybrid quantisation, which takes the place of the one that the build asks for.
        remembers: Whether the outputs are kept, so that the same inputs are simulated only once.

    Attributes:
        edits: What was changed in the plan of a hybrid build.
        traffic_bytes: With ``measures_traffic``, the compiler's estimate of what one inference reads and writes.
        build_seconds: How long the build took.
    """

    def __init__(
        self,
        worker: Worker,
        build: RknnBuild,
        *,
        measures_traffic: bool = False,
        plan: str | None = None,
        remembers: bool = False,
    ):
        self.build = build
        self.plan = plan
        self._known = SpoolByName() if remembers else None
        self._worker = worker
        self._started = False
        self._calls = 0
        self.edits = PlanEdits()
        ctypes.CDLL(None).malloc_trim(0)  # glibc would keep the memory of freed tensors from the toolkit's process.
        start, arguments = time.monotonic(), dict(build.build)
        if build.calibration:
            arguments['dataset'] = _stage_calibration(worker, build.calibration)
        is_hybrid = build.is_hybrid or plan is not None
        verbose = measures_traffic and not is_hybrid
        self.toolkit_version: str = worker.call('configure', config=build.config, verbose=verbose)
        model = str(absolute(build.onnx_file))
        if is_hybrid:
            self._build_hybrid(model, arguments, verbose=measures_traffic)
        else:
            worker.call('build', seconds=BUILD_SECONDS, model=model, load_onnx=build.load_onnx, build=arguments)
        self.traffic_bytes = worker.traffic_bytes
        self.build_seconds = time.monotonic() - start

    def _calibrated_plan(self, model: str, arguments: dict) -> str:
        """Return the plan of a hybrid build. Calibration is the slow step, so builds that share it do it once."""
        worker, build = self._worker, self.build
        contents = [file_digest(Path(model)), [list(map(file_digest, row)) for row in build.calibration]]
        identity = repr([contents, build.config, build.load_onnx, arguments])
        kept = worker.folder / f'{hashlib.sha256(identity.encode(errors="replace")).hexdigest()}.plan'
        if not kept.exists():
            shutil.copyfile(first_hybrid_step(worker, build, {})[-1], kept)
        return kept.read_text(encoding='utf-8')

    def _build_hybrid(self, model: str, arguments: dict, *, verbose: bool) -> None:
        worker = self._worker
        plan = yaml.safe_load(self._calibrated_plan(model, arguments))
        file = next(worker.folder.glob(f'*{_HYBRID_SUFFIX}'))
        self.edits = edit_plan(plan, self.build)
        file.write_text(self.plan or yaml.safe_dump(plan, sort_keys=False), encoding='utf-8')
        worker.call('build_hybrid', seconds=BUILD_SECONDS, stem=file.name.removesuffix(_HYBRID_SUFFIX), verbose=verbose)

    def analyse_accuracy(self, inputs: Sequence[Path], folder: Path) -> None:
        """Run the toolkit's own comparison of the layers, in the simulator."""
        self._worker.call('analyse_accuracy', inputs=list(map(str, inputs)), output_dir=str(folder))

    def export(self, path: Path) -> None:
        self._worker.call('export', path='model.rknn')
        with replacing(path) as partial:
            shutil.move(self._worker.folder / 'model.rknn', partial)

    def infer(self, inputs: Sequence[np.ndarray], **options: object) -> list[np.ndarray]:
        """Call the toolkit's ``inference`` on one sample with these options.

        With ``rknn_batch_size``, samples take the batch's places in turn. The other places hold other values, so that
        a result that comes from the wrong place shows.
        """
        size = self.build.batch_size
        if size == 1:
            return self.infer_batch(inputs, options)
        place = self._calls % size
        self._calls += 1
        batch = [
            np.concatenate([array if other == place else np.flip(array) for other in range(size)]) for array in inputs
        ]
        return [_part_of_batch(output, place, size) for output in self.infer_batch(batch, options)]

    def infer_batch(self, inputs: Sequence[np.ndarray], options: Mapping[str, object]) -> list[np.ndarray]:
        """Pass the arrays to ``inference`` as they are."""
        if self._known is None:
            return self._infer(inputs, options)
        key = repr([options, [(array.shape, _values_digest(array)) for array in inputs]])
        if key in self._known:
            return list(self._known[key])
        outputs = self._infer(inputs, options)
        if len(self._known) < _MOST_REMEMBERED:
            self._known[key] = outputs
        return outputs

    def _infer(self, inputs: Sequence[np.ndarray], options: Mapping[str, object]) -> list[np.ndarray]:
        if not self._started:
            self._worker.call('start_simulator')
            self._started = True
        np.savez(self._worker.folder / 'inputs.npz', *inputs)
        self._worker.call('infer', options=options)
        with np.load(self._worker.folder / 'outputs.npz', allow_pickle=False) as archive:
            return [archive[f'arr_{index}'] for index in range(len(archive.files))]

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run on inputs in the ONNX model's layout. Images go in as NHWC, as mmdeploy's wrapper sends them."""
        fed = [np.ascontiguousarray(array.transpose(0, 2, 3, 1)) if array.ndim == 4 else array for array in inputs]
        return self.infer(fed, data_format=['nhwc' if array.ndim == 4 else 'nchw' for array in inputs])


def first_hybrid_step(worker: Worker, build: RknnBuild, options: Mapping[str, object]) -> list[Path]:
    """Calibrate in a worker that has been configured, and return the model, the data and the plan that it writes."""
    for earlier in (*worker.folder.glob(f'*{_HYBRID_SUFFIX}'), *worker.folder.glob('*.plan')):
        earlier.unlink()
    worker.call(
        'calibrate',
        seconds=BUILD_SECONDS,
        model=str(absolute(build.onnx_file)),
        load_onnx=build.load_onnx,
        dataset=_stage_calibration(worker, build.calibration),
        batch_size=build.build.get('rknn_batch_size'),
        options=options,
    )
    plan = next(worker.folder.glob(f'*{_HYBRID_SUFFIX}'))
    stem = plan.name.removesuffix(_HYBRID_SUFFIX)
    return [plan.with_name(f'{stem}.model'), plan.with_name(f'{stem}.data'), plan]


def _stage_calibration(worker: Worker, rows: Sequence[Sequence[Path]]) -> str:
    # The toolkit splits the list's lines at spaces, so it gets links with plain names.
    folder = worker.folder / 'calibration'
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    lines = []
    for number, row in enumerate(rows):
        names = [f'{number}_{position}{file.suffix.lower()}' for position, file in enumerate(row)]
        for name, file in zip(names, row):
            (folder / name).symlink_to(absolute(file))
        lines.append(' '.join(names) + '\n')
    (folder / 'dataset.txt').write_text(''.join(lines), encoding='ascii')
    return 'calibration/dataset.txt'


def _values_digest(array: np.ndarray) -> str:
    """The simulator gives the same for pixels as bytes and as floats."""
    return hashlib.sha256(np.ascontiguousarray(array, np.promote_types(array.dtype, np.float32)).data).hexdigest()


def _part_of_batch(output: np.ndarray, place: int, size: int) -> np.ndarray:
    if not output.ndim or len(output) % size:
        raise MalformedOutputError(f'An output has the shape {list(output.shape)}, which holds no batch of {size}.')
    return np.split(output, size)[place]
