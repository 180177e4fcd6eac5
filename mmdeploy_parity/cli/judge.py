"""Apply new tolerances to a stored run, or compare two stored runs. Nothing is inferred."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmdeploy_parity.cli.common import add_verbose_argument, execute
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import absolute

if TYPE_CHECKING:
    from mmdeploy_parity.check.run import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('run', metavar='RUN', help='a report folder, or its report.json')
    parser.add_argument(
        'other', nargs='?', metavar='OTHER', help="a second one, whose converted model is compared with RUN's"
    )
    parser.add_argument(
        '--tolerance',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help='limits that replace the stored ones, such as min_iou=0.9',
    )
    parser.add_argument(
        '--score-threshold', type=float, metavar='SCORE', help='the lowest score that the verdict covers'
    )
    parser.add_argument(
        '--max-map-drop',
        '--max-metric-drop',
        type=float,
        metavar='DROP',
        help='fail if mAP, mIoU or top-1 accuracy falls by more, on a scale of 0 to 1',
    )
    parser.add_argument(
        '--after',
        choices=('torch2onnx', 'onnx2rknn', 'to_backend'),
        help='change, or compare, only the stages after this step',
    )
    parser.add_argument(
        '--report-dir',
        type=Path,
        metavar='DIR',
        help='where the new report goes (default: RUN_judged, or OTHER_judged)',
    )
    add_verbose_argument(parser)


def run(options: argparse.Namespace) -> int:
    from mmdeploy_parity.drivers.rejudge import Changes, rejudge_run
    from mmdeploy_parity.drivers.two_runs import compare_runs
    from mmdeploy_parity.settings import parse_settings
    from mmdeploy_parity.store.stored_run import StoredRun

    stored: list[StoredRun] = []
    changes: list[Changes] = []

    def find_report_dir() -> Path:
        given = {name: getattr(options, name) for name in ('score_threshold', 'max_map_drop', 'after')}
        changes.append(parse_settings(Changes, {**given, 'tolerance': _pairs(options.tolerance) or None}, 'options'))
        stored.extend(StoredRun.open(absolute(path)) for path in filter(None, (options.run, options.other)))
        last = stored[-1].folder
        folder = absolute(options.report_dir or last.parent / f'{last.name}_judged')
        for source in stored:
            # A new report retires what its folder holds, "previous" included.
            if Path(os.path.realpath(source.folder)).is_relative_to(os.path.realpath(folder)):
                raise InputError(f'{folder} holds the stored run, which would be lost. Choose another --report-dir.')
        return folder

    def work(run: Run) -> None:
        if options.other:
            compare_runs(stored[0], stored[1], changes[0], run)
        else:
            rejudge_run(stored[0], changes[0], run)

    return execute(options, find_report_dir, work)


def _pairs(arguments: list[str]) -> dict[str, Any]:
    pairs = [argument.partition('=') for argument in arguments]
    for key, equals, _ in pairs:
        if not equals:
            raise InputError(f'--tolerance takes KEY=VALUE, such as min_iou=0.9, not {key!r}.')
    return {key: None if value.lower() == 'none' else value for key, _, value in pairs}
