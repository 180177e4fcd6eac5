"""Build and run a model with the toolkit alone, and apply the usual checks. Nothing of the product is imported."""

from __future__ import annotations

import json
import os
import runpy
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from rknn.api import RKNN

from benchmarks.published.builds import Build
from benchmarks.published.graphs import decoder_of, open_session
from benchmarks.published.losses import plain_loss


@contextmanager
def _toolkit(build: Build, script: str | None = None) -> Iterator[RKNN]:
    """Build by the settings, or by a convert.py, in a scratch folder."""
    settings, start = json.loads((build.folder / 'rknn.json').read_bytes()), Path.cwd()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # The toolkit litters.
        if script:
            rknn = runpy.run_path(script)['build']()
        else:
            rknn = RKNN()
            rknn.config(**settings['config'])
            if rknn.load_onnx(str(build.onnx_file)) or rknn.build(**settings['build']):
                raise RuntimeError(f'The toolkit cannot build {build.folder}.')
        yield rknn
        rknn.release()
        os.chdir(start)


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first.ravel().astype(float), second.ravel().astype(float)
    with np.errstate(all='ignore'):
        return float(np.nan_to_num(first @ second / np.linalg.norm(first) / np.linalg.norm(second)))


def _compare(build: Build, rknn: RKNN, *, feeds_right: bool) -> dict[str, Any]:
    session, decode = open_session(build.onnx_file), decoder_of(build.model, build.onnx_file)
    mean, std = (np.float32(build.model.model_input[key]) for key in ('mean', 'std'))

    def read(outputs: Sequence[np.ndarray], image: np.ndarray) -> Any:
        return decode(outputs, image.shape[:2]) if decode else outputs[0]

    rknn.init_runtime(target=None)
    expected, found, cosines, is_close = [], [], [], True
    for file in build.images('test'):
        image = cv2.imread(str(file))
        right = build.pixels(image)
        ours = session.run(None, {session.get_inputs()[0].name: ((right - mean) / std).transpose(0, 3, 1, 2)})
        theirs = rknn.inference([right if feeds_right else build.fed(image)], data_format='nhwc')
        expected.append(read(ours, image))
        found.append(read(theirs, image))
        cosines.append(min(map(_cosine, ours, theirs)))
        is_close &= all(np.allclose(b, a, rtol=1e-3, atol=1e-3) for a, b in zip(ours, theirs))
    loss, results = plain_loss(build.model.task, expected, found)
    return dict(loss=loss, results=results, allclose=is_close, cosine=min(cosines))


def _analysed_cosine(build: Build, rknn: RKNN) -> float:
    """Return the lowest cosine of an output in the toolkit's own analysis of the first test image."""
    rknn.accuracy_analysis(
        inputs=[build.fed(cv2.imread(str(build.images('test')[0]))).transpose(0, 3, 1, 2)],
        output_dir='snapshot',
        target=None,
    )
    text = Path('snapshot/error_analysis.txt').read_text(encoding='utf-8')
    (build.folder / 'error_analysis.txt').write_text(text, encoding='utf-8')
    # A row is "[Operator] name cosine | distance ...", first for the whole model up to that layer.
    rows = {row[1]: row[2] for row in map(str.split, text.splitlines()) if len(row) > 2 and row[0].startswith('[')}
    names = [port.name for port in open_session(build.onnx_file).get_outputs()]
    return min(float(np.nan_to_num(float(rows[name]))) for name in names)


def measure(build: Build) -> dict[str, Any]:
    """Return the loss, the lowest cosine of any output and sample, and what ``allclose`` and the toolkit say."""
    start = time.process_time()
    with _toolkit(build) as rknn:
        figures = _compare(build, rknn, feeds_right=False)
        middle = time.process_time()
        figures['analysed_cosine'] = _analysed_cosine(build, rknn)
    return dict(figures, cpu_seconds=middle - start, analysis_seconds=time.process_time() - middle)


def measure_repair(build: Build, script: str) -> float:
    """Return the loss of what a repair's convert.py builds, when it is fed as the model should be."""
    with _toolkit(build, script) as rknn:
        return _compare(build, rknn, feeds_right=True)['loss']
