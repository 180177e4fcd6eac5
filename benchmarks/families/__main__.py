"""Convert every family with --fix, follow the printed advice, and write the table of docs/families.md."""

from __future__ import annotations

import argparse
import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.families.cases import CASES, Case
from benchmarks.families.table import render
from mmdeploy_parity.cli.main import main as run_command
from mmdeploy_parity.files import write_text
from mmdeploy_parity.report.advice import after_repair
from mmdeploy_parity.results.report import Report

ROOT = Path(__file__).resolve().parents[2]
ZOO = ROOT / 'zoo'
PAGE = ROOT / 'docs' / 'families.md'
MAX_RUNS = 3


def find_model(name: str, work: Path) -> Path:
    """Return the folder of the zoo's model, or else of one that is trained now."""
    if (ZOO / name).is_dir():
        return ZOO / name
    if not (work / 'models' / name / 'model.pth').exists():
        subprocess.run([sys.executable, ZOO / 'training' / 'train.py', name, '--out', work / 'models'], check=True)
    return work / 'models' / name


def find_config(case: Case, mmdeploy_configs: Path) -> Path:
    owner, _, path = case.config.partition(':')
    mmyolo = Path(importlib.util.find_spec('mmyolo').origin).parent
    return (
        dict(mmdeploy=mmdeploy_configs, mmyolo=mmyolo / '.mim' / 'configs' / 'deploy', ours=ROOT / 'configs')[owner]
        / path
    )


def convert(case: Case, mmdeploy_configs: Path, work: Path) -> None:
    """Run with --fix, and again for as long as the report names more to accept."""
    model, folder = find_model(case.model, work), work / case.name
    shutil.rmtree(folder, ignore_errors=True)
    command = ['deploy', find_config(case, mmdeploy_configs), model / 'model.py', model / 'model.pth']
    command += [ZOO / 'images' / '00.jpg', '--test-img', ZOO / 'images', '--work-dir', folder / 'model', '--fix']
    if case.side:
        command += ['--cfg-options', 'backend_config.common_config.target_platform=rk3588']
        command += [f'onnx_config.input_shape=[{case.side},{case.side}]']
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
    parser.add_argument('work', type=Path, help='the folder for the trained models and the reports')
    parser.add_argument(
        '--only', nargs='*', choices=[case.name for case in CASES], metavar='CASE', help='as in yolov5_ort'
    )
    options = parser.parse_args()
    if not (options.configs / 'mmdet').is_dir():
        parser.error(f"{options.configs} is not mmdeploy's configs folder: it has no mmdet/.")
    for case in CASES:
        if options.only is None or case.name in options.only:
            print(f'\n=== {case.name}', flush=True)
            convert(case, options.configs, options.work)
    runs = {case: read_reports(options.work / case.name) for case in CASES}
    if not all(runs.values()):
        print(f'{PAGE.name} is left as it is until every case has run.')
        return
    page, table = PAGE.read_text(encoding='utf-8'), render(runs)
    write_text(PAGE, re.sub(r'(?<=<!-- table -->\n).*(?=<!-- end -->)', lambda _: f'{table}\n', page, flags=re.S))


if __name__ == '__main__':
    main()
