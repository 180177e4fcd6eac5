"""Convert every family with --fix, follow the printed advice, and write the tables of docs/families.md."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import multiprocessing
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import cv2

from benchmarks.families import codebases
from benchmarks.families.cases import DETECTION, Case
from benchmarks.families.stock import write_model
from benchmarks.families.table import ends_in_a_pass, row, with_table
from mmdeploy_parity.cli.main import main as run_command
from mmdeploy_parity.files import write_text
from mmdeploy_parity.report.advice import after_repair
from mmdeploy_parity.results.report import Report

ROOT = Path(__file__).resolve().parents[2]
ZOO = ROOT / 'zoo'
PAGE = ROOT / 'docs' / 'families.md'
MAX_RUNS = 3
TABLES = dict(
    detection=DETECTION,
    segmentation=codebases.SEGMENTATION,
    pose=codebases.POSE,
    classification=codebases.CLASSIFICATION,
)
CASES = [case for cases in TABLES.values() for case in cases]
# Widths and heights. Each becomes a multiple of 16 in a segmentor's pipeline, without which UNet itself does not run.
SIZES = [(200, 150), (120, 180), (200, 120), (150, 200), (160, 160), (240, 180), (180, 120), (120, 200)]
SIZES_OF_ONE_PROPORTION = [(200, 150), (160, 120), (320, 240), (240, 180)]


def find_images(case: Case, work: Path) -> Path:
    if case.stock is None:
        return ZOO / 'images'
    count = 24 if case.is_rknn else len(SIZES)  # A verdict at fp16 is an estimate, and needs more.
    folder = work / f'images_{count}{"_4x3" if case.one_proportion else ""}'
    sizes = SIZES_OF_ONE_PROPORTION if case.one_proportion else SIZES
    folder.mkdir(parents=True, exist_ok=True)
    for file, size in zip(sorted((ZOO / 'images').iterdir())[:count], itertools.cycle(sizes)):
        if not (folder / file.name).exists():
            cv2.imwrite(str(folder / file.name), cv2.resize(cv2.imread(str(file)), size))
    return folder


def find_model(case: Case, work: Path) -> Path:
    """Return the folder of the zoo's model, or else of one that is made now."""
    if case.stock is None and (ZOO / case.model).is_dir():
        return ZOO / case.model
    folder = work / 'models' / case.model
    if (folder / 'model.pth').exists():
        return folder
    if case.stock:
        in_a_fork(write_model, case.stock, ZOO, folder)
    else:
        subprocess.run([sys.executable, ZOO / 'training' / 'train.py', case.model, '--out', folder.parent], check=True)
    return folder


def find_config(case: Case, mmdeploy_configs: Path) -> Path:
    owner, _, path = case.config.partition(':')
    mmyolo = Path(importlib.util.find_spec('mmyolo').origin).parent
    return (
        dict(mmdeploy=mmdeploy_configs, mmyolo=mmyolo / '.mim' / 'configs' / 'deploy', ours=ROOT / 'configs')[owner]
        / path
    )


def in_a_fork(function: Callable[..., None], *arguments: object) -> None:
    """Keep one model's registries and rewriters from the next, without importing torch again."""
    process = multiprocessing.get_context('fork').Process(target=function, args=arguments)
    process.start()
    process.join()


def convert(case: Case, mmdeploy_configs: Path, work: Path) -> None:
    """Run with --fix, and again for as long as the report names more to accept."""
    model, images, folder = find_model(case, work), find_images(case, work), work / case.name
    shutil.rmtree(folder, ignore_errors=True)
    command = ['deploy', find_config(case, mmdeploy_configs), model / 'model.py', model / 'model.pth']
    command += [images / '00.jpg', '--test-img', images, '--work-dir', folder / 'model', '--fix']
    if case.size:
        command += ['--cfg-options', 'onnx_config.input_shape=[{},{}]'.format(*case.size)]
    if case.is_rknn:
        command += ['backend_config.common_config.target_platform=rk3588']
    for number in range(MAX_RUNS):
        run_command([*map(str, command), '--report-dir', str(folder / f'run_{number}')])
        repair = read_reports(folder)[-1].repair
        offered = re.search(r'--accept [\w ]+$', (repair and after_repair(repair)) or '')
        if not offered:
            return
        command += offered[0].split()


def read_reports(folder: Path) -> list[Report]:
    return [Report.model_validate_json(file.read_bytes()) for file in sorted(folder.glob('run_*/report.json'))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('configs', type=Path, help="the configs folder of mmdeploy's source, which its wheel lacks")
    parser.add_argument('work', type=Path, help='the folder for the models and the reports')
    names = [*TABLES, *(case.name for case in CASES)]
    parser.add_argument('--only', nargs='*', choices=names, metavar='NAME', help='tables or cases: pose, yolov5_ort')
    parser.add_argument('--again', action='store_true', help='also run the cases that have passed in the folder')
    options = parser.parse_args()
    if not (options.configs / 'mmdet').is_dir():
        parser.error(f"{options.configs} is not mmdeploy's configs folder: it has no mmdet/.")
    importlib.import_module('mmdeploy_parity.drivers.deploy')  # Each fork would import it again.
    for title, cases in TABLES.items():
        for case in cases:
            is_chosen = options.only is None or {title, case.name} & set(options.only)
            if is_chosen and (options.again or not ends_in_a_pass(read_reports(options.work / case.name))):
                print(f'\n=== {case.name}', flush=True)
                in_a_fork(convert, case, options.configs, options.work)
                if reports := read_reports(options.work / case.name):
                    print(row(f'| {case.name} |', reports), flush=True)
        runs = {case.name: read_reports(options.work / case.name) for case in cases}
        write_text(PAGE, with_table(PAGE.read_text(encoding='utf-8'), title, cases, runs))


if __name__ == '__main__':
    main()
