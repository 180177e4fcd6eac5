"""Score the product on published models: python -m benchmarks.published FOLDER

FOLDER holds photographs in test/ and in calibration/, and the ONNX files that docs/score.md lists. A model whose file
is missing is left out. The timm models are downloaded from Hugging Face, which needs `pip install timm`.

Each result is kept in FOLDER/results/ and is not measured again, so an interrupted run goes on where it stopped.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.published import plain, product
from benchmarks.published.builds import MISTAKES, RIGHT, Build, mistakes_of
from benchmarks.published.models import MODELS
from benchmarks.published.tables import tables
from mmdeploy_parity.files import write_text
from mmdeploy_parity.runtimes.rknn.toolkit.client import reusing_workers

STEPS = ('plain', 'check', 'fix')


def measure(build: Build, step: str, toolkit: Executor) -> dict[str, Any]:
    if step == 'plain':
        return toolkit.submit(plain.measure, build).result()
    if step == 'check':
        return product.check(build)
    result = product.fix(build)
    if result['convert_script']:
        result['loss'] = toolkit.submit(plain.measure_repair, build, result['convert_script']).result()
    return result


def is_due(build: Build, step: str) -> bool:
    if build.result(step):
        return False
    check = build.result('check')
    return step != 'fix' or bool(check and check['verdict'] == 'fail')


def chosen_builds(options: argparse.Namespace) -> list[Build]:
    sources, builds = options.folder.resolve(), []
    for name in options.models:
        if not (MODELS[name].is_on_hub or (sources / MODELS[name].source).exists()):
            print(f'{name} is left out, since {sources} has no {MODELS[name].source}.')
            continue
        mistakes = mistakes_of(name)
        wanted = options.builds or [*RIGHT, mistakes[0]]
        builds += [Build(sources, name, kind) for kind in wanted if kind in (*RIGHT, *mistakes)]
    return builds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('folder', type=Path)
    parser.add_argument(
        '--models', nargs='+', choices=MODELS, default=list(MODELS), metavar='NAME', help='of %(choices)s'
    )
    parser.add_argument(
        '--builds',
        nargs='+',
        choices=[*RIGHT, *MISTAKES],
        metavar='KIND',
        help='of %(choices)s (default: int8, fp16 and one mistake, which the models take in turn)',
    )
    parser.add_argument(
        '--steps',
        nargs='*',
        choices=STEPS,
        default=STEPS,
        help='plain uses the toolkit alone, check gives the verdict, and fix explains and repairs a failure; '
        'with none, the tables show what has been measured',
    )
    options = parser.parse_args()
    for name in ('test', 'calibration'):
        if not any((options.folder / name).glob('*')):
            parser.error(f'put photographs into {options.folder / name}')
    return options


def main() -> None:
    options = parse_arguments()
    builds = chosen_builds(options)
    # The toolkit gets a process of its own, since it changes the folder and the logging.
    with ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as toolkit, reusing_workers():
        for build in builds:
            for step in options.steps:
                if is_due(build, step):
                    print(f'Measuring {build.name}, {build.kind}: {step}', flush=True)
                    build.write()
                    write_text(build.folder / f'{step}.json', json.dumps(measure(build, step, toolkit)))
    kinds = options.builds or (*RIGHT, *MISTAKES)
    print(tables([Build(options.folder.resolve(), name, kind) for name in options.models for kind in kinds]))


if __name__ == '__main__':
    main()
