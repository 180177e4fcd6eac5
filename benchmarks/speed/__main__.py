"""Run the speed benchmarks and print their table: ``python -m benchmarks.speed [JOB ...]``."""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.speed.jobs import JOBS
from benchmarks.speed.process import CPU_TIME


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('jobs', nargs='*', metavar='JOB', help=f'some of {", ".join(JOBS)} (default: all)')
    parser.add_argument('--keep', type=Path, metavar='DIR', help='keep the images, exports and reports here')
    parser.add_argument('--cpu-time', action='store_true', help='compare processor time, as a busy machine needs')
    options = parser.parse_args()
    if options.cpu_time:
        os.environ[CPU_TIME] = '1'
    if set(options.jobs) - JOBS.keys():
        parser.error(f'The jobs are: {", ".join(JOBS)}.')
    print('| Job | Measured | Baseline | Ratio |\n|---|---|---|---|')
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        os.environ['MMDEPLOY_PARITY_CACHE'] = str(Path(scratch, 'cache'))
        for name in options.jobs or JOBS:
            for row in JOBS[name](folder):
                print(row, flush=True)


if __name__ == '__main__':
    main()
