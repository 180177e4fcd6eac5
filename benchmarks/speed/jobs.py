"""The jobs. Each yields rows of the table."""

from __future__ import annotations

import importlib.util
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed.process import ROOT, baseline, measure, parity, row, until_verdict

ZOO = ROOT / 'zoo'
DEPLOY_CFG = ZOO / 'deploy' / 'ort_dynamic.py'
# A shared machine's speed drifts by more than a check costs over its floor, so each side's best round counts.
ROUNDS = int(os.environ.get('MMDEPLOY_PARITY_BENCHMARK_ROUNDS', 3))


class Model(NamedTuple):
    deploy_cfg: Path
    model_cfg: Path
    checkpoint: Path
    onnx_file: Path

    def check(self, images: Path, report_dir: Path) -> list[object]:
        return ['check', *self[:3], '--model', self.onnx_file, '--test-img', images, '--report-dir', report_dir]


def _images(folder: Path, kind: str, count: int) -> Path:
    target = folder / f'{kind}_{count}'
    if not target.exists():
        measure('-m', 'benchmarks.speed.inputs', kind, target, count)
    return target / 'images'


def _exported(work_dir: Path, model_cfg: Path, checkpoint: Path, image: Path) -> Model:
    model = Model(DEPLOY_CFG, model_cfg, checkpoint, work_dir / 'end2end.onnx')
    if not model.onnx_file.exists():
        parity('deploy', *model[:3], image, '--work-dir', work_dir, '--no-explain', '--no-cache')
    return model


def _from_zoo(folder: Path, name: str) -> Model:
    return _exported(folder / name, ZOO / name / 'model.py', ZOO / name / 'model.pth', ZOO / 'images' / '00.jpg')


def _detr(folder: Path) -> tuple[Model, Path]:
    images = _images(folder, 'detr', 50)
    files = images.with_name('detr_r50.py'), images.with_name('detr_r50.pth')
    return _exported(folder / 'detr', *files, images / '00.jpg'), images


def _against_the_floor(title: str, model: Model, images: Path, folder: Path) -> Iterator[str]:
    command = [*model.check(images, folder / 'report'), '--no-explain']
    states = {'nothing cached': 'both', 'reference cached': 'backend'}
    times: dict[str, list[tuple[float, float]]] = {state: [] for state in states}
    for _ in range(ROUNDS):
        shutil.rmtree(os.environ['MMDEPLOY_PARITY_CACHE'], ignore_errors=True)
        for state, sides in states.items():
            floor = baseline('run_models', *model, images, sides)
            times[state].append((parity(*command).seconds, floor.seconds))
    for state, pairs in times.items():
        yield row(f'{title}, {state}', *map(min, zip(*pairs)))


def detr(folder: Path) -> Iterator[str]:
    yield from _against_the_floor('DETR, 50 photographs', *_detr(folder), folder)


def yolox(folder: Path) -> Iterator[str]:
    images = _images(folder, 'scenes', 1000)
    yield from _against_the_floor('YOLOX, 1,000 images', _from_zoo(folder, 'yolox'), images, folder)


def hrnet(folder: Path) -> Iterator[str]:
    images, work_dir = _images(folder, 'hrnet', 8), folder / 'hrnet'
    model = Model(DEPLOY_CFG, images.with_name('model.py'), images.with_name('model.pth'), work_dir / 'end2end.onnx')
    deploy = ['deploy', *model[:3], images / '00.jpg', '--work-dir', folder / 'hrnet_checked', '--test-img', images]
    rounds = [
        (until_verdict(*deploy, '--no-cache'), baseline('export_and_run', *model, images).seconds)
        for _ in range(ROUNDS)
    ]
    yield row('Full-size Faster R-CNN HRNet-w18, 8 photographs: the verdict on screen', *map(min, zip(*rounds)))
    command = [*model.check(images, folder / 'hrnet_report'), '--no-cache']
    alone, explained = parity(*command, '--no-explain'), parity(*command, '--explain-seconds', 3600)
    yield row('The same, check and explanation against the check', explained.seconds, alone.seconds)


def int8(folder: Path) -> Iterator[str]:
    case = _images(folder, 'ocr', 30).parent
    command = ['tensors', case / 'model.onnx', '--rknn', case / 'rknn.json', '--inputs', case / 'test']
    command += ['--task', 'text', '--report-dir', folder / 'int8_report', '--explain-seconds', 3600]
    for title, flags in (('explained', []), ('with `--fix`', ['--fix'])):
        rounds = [
            (parity(*command, *flags, codes=(0, 1, 3)).seconds, baseline('build_and_run', case).seconds)
            for _ in range(ROUNDS)
        ]
        yield row(f'PP-OCRv4 in int8, 30 lines, {title}', *map(min, zip(*rounds)))


def fp16(folder: Path) -> Iterator[str]:
    if importlib.util.find_spec('DISTS_pytorch') is None:
        yield '| The fp16 repair: not run. It needs `pip install DISTS-pytorch` | | | |'
        return
    case = folder / 'dists'
    if not (case / 'rknn.json').exists():
        measure('-m', 'benchmarks.speed.dists', case, '1e-9')
    command = ['tensors', case / 'model.onnx', '--rknn', case / 'rknn.json', '--inputs', *sorted(case.glob('input_*'))]
    plain = baseline('build_and_run_pairs', case)
    repair = parity(*command, '--fix', '--report-dir', folder / 'dists_report', codes=(0,))
    yield row('DISTS at 256x256 with guards of 1e-9, explained and repaired', repair.seconds, plain.seconds)
    yield row('The same, peak memory of all processes', repair.total_mb, plain.total_mb, 'MB')


def trace(folder: Path) -> Iterator[str]:
    if importlib.util.find_spec('polygraphy') is None:
        yield '| Layer trace: not run. It needs `pip install polygraphy` | | | |'
        return
    model, images = _detr(folder)
    ours = baseline('trace_layers', *model, images / '00.jpg')
    flags = ['--onnxrt', '--onnx-outputs', 'mark', 'all', '--input-shapes', 'input:[1,3,480,640]', '--save-outputs']
    program = 'import sys; from polygraphy.tools._main import main; sys.exit(main())'
    theirs = measure('-c', program, 'run', model.onnx_file, *flags, folder / 'layers.json')
    (folder / 'layers.json').unlink()
    yield row('Layer trace of DETR, whole process', ours.seconds, theirs.seconds)
    yield row('The same, from loading the graph on', float(ours.last_line), theirs.seconds)
    yield row('The same, peak memory', ours.peak_mb, theirs.peak_mb, 'MB')


def overflow(folder: Path) -> Iterator[str]:
    case = ZOO / 'tensors' / 'similarity_overflow'
    toolkit = float(baseline('accuracy_analysis', case).last_line)
    yield row('Locating an fp16 overflow', float(baseline('scan_ranges', case).last_line), toolkit)
    command = ['tensors', case / 'model.onnx', '--inputs', case / 'input_0.npz', '--rknn', case / 'rknn.json']
    alone, explained = (parity(*command, '--report-dir', folder / 'report', *more) for more in (['--no-explain'], []))
    yield row('Locating it, proving it and tracing every layer', explained.seconds - alone.seconds, toolkit)


def scale(folder: Path) -> Iterator[str]:
    model, report = _from_zoo(folder, 'yolox'), folder / 'large_report'
    few, many = (parity(*model.check(_images(folder, 'scenes', count), report), '--no-cache') for count in (500, 5000))
    yield row('YOLOX, 5,000 images against 500', many.seconds, few.seconds)
    yield row('The same, peak memory', many.peak_mb, few.peak_mb, 'MB')
    yield row('Its `report.html`', (report / 'report.html').stat().st_size / 1e6, unit='MB')
    yield row('`judge` on it', parity('judge', report, '--tolerance', 'max_shift_px=0.1').seconds)
    yield row('`--help`', parity('--help').seconds)


def tensors(folder: Path) -> Iterator[str]:
    for title, flags in (('passing', []), ('failing and explained', ['--fed'])):
        costs = []
        for count in (20, 200):
            images = _images(folder, 'tensors', count)
            command = [
                'tensors',
                images.with_name('model.onnx'),
                '--rknn',
                images.with_name('rknn.json'),
                '--inputs',
                images,
            ]
            fed = [*flags, images.with_name('reversed')] if flags else []
            costs.append(parity(*command, *fed, '--report-dir', folder / 'tensors_report'))
        yield row(
            f'`tensors` at 640x640, {title}, 200 images against 20, peak memory',
            costs[1].peak_mb,
            costs[0].peak_mb,
            'MB',
        )
    stored = sum(file.stat().st_size for file in (folder / 'tensors_report' / 'run').rglob('*'))
    yield row('What it stores for 200', stored / 1e6, unit='MB')


def matching(_: Path) -> Iterator[str]:
    from benchmarks.speed.matching import rows  # The other jobs measure memory, and keep this process small.

    return rows()


JOBS: dict[str, Callable[[Path], Iterator[str]]] = {
    job.__name__: job for job in (hrnet, int8, fp16, detr, yolox, trace, overflow, scale, tensors, matching)
}
