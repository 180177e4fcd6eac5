"""Run ``mmdeploy-parity tensors`` on a build, as its owner would."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.published.builds import Build
from mmdeploy_parity.cli.main import main as run_command


def _run(build: Build, report_dir: Path, *flags: str) -> dict[str, Any]:
    images = build.images('test')
    arguments = [build.onnx_file, '--rknn', build.folder / 'rknn.json', '--task', build.model.task, '--inputs', *images]
    if build.model.decode:
        arguments += ['--decode', f'{build.folder / "decode.py"}:decode']
    with tempfile.TemporaryDirectory() as scratch:
        if build.reverses_colours:
            arguments.append('--fed')
            for number, file in enumerate(images):
                arguments.append(Path(scratch, f'{number:04d}.npy'))
                np.save(arguments[-1], build.fed(cv2.imread(str(file))))
        code = run_command(['tensors', *map(str, arguments), '--report-dir', str(report_dir), *flags])
    if code not in (0, 1, 3):
        raise SystemExit(code)
    return json.loads((report_dir / 'report.json').read_bytes())


def check(build: Build) -> dict[str, Any]:
    report = _run(build, build.folder / 'check', '--no-explain')
    return dict(verdict=report['verdict'], reason=report['stages'][-1]['reason'])


def fix(build: Build) -> dict[str, Any]:
    report_dir = build.folder / 'fix'
    report = _run(build, report_dir, '--fix')
    repair = report['repair'] or {}
    script = repair.get('convert_script')
    return dict(
        proven=[cause['id'] for cause in report['stages'][-1]['causes'] if cause['status'] == 'proven'],
        verdict=repair.get('verdict'),
        applied=repair.get('applied', []),
        convert_script=script and str(report_dir / script),
    )
