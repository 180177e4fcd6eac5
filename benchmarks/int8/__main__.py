"""Set ``--fix`` beside each option of the toolkit: python -m benchmarks.int8 FOLDER [--models ...] [--methods ...]

FOLDER has a folder for each model, with model.onnx, its int8 settings in rknn.json, and case.json:

    task         detection, classification or text
    inputs       the folder of test images
    decode       for a detector or text, the name of a function in decoders.py
    annotations  optional: a COCO file, which adds AP
    deploy       optional: the arguments of the command ``deploy``, which then takes the place of ``tensors``

Each result is kept in the model's results/ folder and is not measured again. Delete it to measure anew.
"""

from __future__ import annotations

import argparse
import json
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

OPTIONS = ('normal', 'kl_divergence', 'mmse', 'auto_hybrid')
METHODS = (*OPTIONS, 'fix', 'explain')
ROOT = Path(__file__).resolve().parents[2]


def run(log: Path, folder: Path, *arguments: object) -> tuple[int, float]:
    """Return the exit code of a Python process, and the CPU seconds that it and its children took."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with log.open('wb') as stream:
        command = [sys.executable, *map(str, arguments)]
        code = subprocess.run(command, cwd=folder, stdout=stream, stderr=stream, check=False).returncode
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return code, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def run_plain(folder: Path, method: str, result: Path) -> None:
    log = result.with_suffix('.plain.log')
    if run(log, ROOT, '-m', 'benchmarks.int8.plain', folder, method, result)[0]:
        sys.exit(f'The toolkit failed on {folder.name}. See {log}.')


def run_product(folder: Path, method: str, result: Path) -> None:
    """Run the check, and then measure the model that its convert.py builds with the toolkit alone."""
    case, report = json.loads((folder / 'case.json').read_bytes()), result.with_suffix('')
    if 'deploy' in case:
        arguments = ['deploy', *case['deploy'], '--test-img', case['inputs'], '--work-dir', f'{report}_work']
    else:
        arguments = ['tensors', 'model.onnx', '--rknn', 'rknn.json', '--inputs', case['inputs'], '--task', case['task']]
        if 'decode' in case:
            arguments += ['--decode', f'{Path(__file__).with_name("decoders.py")}:{case["decode"]}']
    arguments += ['--report-dir', report, *['--fix'] * (method == 'fix')]
    code, seconds = run(result.with_suffix('.log'), folder, '-m', 'mmdeploy_parity', *arguments)
    figures = dict(exit_code=code, cpu_seconds=seconds)
    repair = json.loads((report / 'report.json').read_bytes()).get('repair') or {}
    if repair.get('convert_script'):
        counted = result.with_suffix('.counted')
        run_plain(folder, repair['convert_script'], counted)
        chosen = next((build for build in repair['builds'] if build['chosen']), {})
        figures = {**json.loads(counted.read_bytes()), **figures, 'build': chosen}
    result.write_text(json.dumps(figures), encoding='utf-8')


def counted(figures: dict[str, Any]) -> str:
    if 'kept' not in figures:
        return 'not measured'
    overlap = f', IoU {figures["iou"]:.2f}' if figures.get('iou') else ''
    precision = f', AP {figures["ap"]:.3f} of {figures["onnx_ap"]:.3f}' if figures.get('ap') else ''
    return f'{figures["kept"]} of {figures["total"]}{overlap}{precision}'


def row(folder: Path) -> list[str]:
    files = {method: folder / 'results' / f'{method}.json' for method in METHODS}
    found = {method: json.loads(file.read_bytes()) if file.exists() else {} for method, file in files.items()}
    cells = [folder.name, *(counted(found[method]) for method in (*OPTIONS, 'fix'))]
    build = found['fix'].get('build')
    cells.append(
        f'{build["name"]}, {build["fp16_share"]:.1%} in fp16, exit {found["fix"]["exit_code"]}' if build else ''
    )
    for method in ('explain', 'fix'):
        seconds, plain = found[method].get('cpu_seconds'), found['normal'].get('cpu_seconds')
        cells.append(f'{seconds / plain:.1f}' if seconds and plain else 'not measured')
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('folder', type=Path)
    parser.add_argument('--models', nargs='+', help='the folders to measure; by default all')
    parser.add_argument('--methods', nargs='*', choices=METHODS, default=METHODS)
    arguments = parser.parse_args()
    root = arguments.folder.resolve()
    names = arguments.models or sorted(file.parent.name for file in root.glob('*/case.json'))
    for name in names:
        for method in arguments.methods:
            result = root / name / 'results' / f'{method}.json'
            result.parent.mkdir(exist_ok=True)
            if not result.exists():
                (run_plain if method in OPTIONS else run_product)(root / name, method, result)
    header = ['Model', *OPTIONS, '--fix', 'Its build', 'Time to explain', 'Time with --fix']
    for cells in (header, ['---'] * len(header), *(row(root / name) for name in names)):
        print(f'| {" | ".join(cells)} |')


if __name__ == '__main__':
    main()
