"""Run the trials and print the score: ``python -m benchmarks.score``."""

from __future__ import annotations

import argparse
import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from benchmarks.score import codebases, detectors, programs, tensors
from benchmarks.score.trial import Score, score
from mmdeploy_parity.runtimes.rknn.toolkit.client import reusing_workers

GROUPS = dict(
    detectors=lambda rng: chain(detectors.faults(rng, repeats=1), detectors.healthy(rng)),
    tensors=lambda rng: chain(tensors.faults(rng), tensors.healthy(rng, count=8)),
    programs=programs.trials,
    codebases=codebases.trials,
)


def tables(scores: Sequence[Score]) -> str:
    faults = [found for found in scores if found.faulty and (found.past_tolerance or found.alarm)]
    healthy = [found for found in scores if not found.faulty]
    lines = [
        '| Fault | Past the tolerance | Caught | Inconclusive | Placed | Named | allclose catches | Cosine catches |',
        '|---' * 8 + '|',
    ]
    for kind in [*dict.fromkeys(found.kind for found in faults), 'all']:
        rows = [found for found in faults if kind in (found.kind, 'all')]
        counts = [
            sum(getattr(row, key) for row in rows)
            for key in ('alarm', 'inconclusive', 'placed', 'named', 'allclose_alarm', 'cosine_alarm')
        ]
        lines.append(f'| {kind} | {len(rows)} | {" | ".join(map(str, counts))} |')
    lines += ['', '| Healthy | Runs | False alarms | Inconclusive | Of allclose | Of cosine |', '|---' * 6 + '|']
    for precision, runs in sorted(Counter(found.precision for found in healthy).items()):
        rows = [found for found in healthy if found.precision == precision]
        counts = [
            sum(getattr(row, key) for row in rows)
            for key in ('alarm', 'inconclusive', 'allclose_alarm', 'cosine_alarm')
        ]
        lines.append(f'| {precision} | {runs} | {" | ".join(map(str, counts))} |')
    weak = sum(found.faulty for found in scores) - len(faults)
    wrong = [f'{cause} ({found.kind})' for found in scores for cause in found.wrong_proofs]
    return '\n'.join(
        [*lines, '', f'Planted faults within the tolerance: {weak}. Wrong proofs: {len(wrong)} {wrong or ""}']
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('groups', nargs='*', metavar='GROUP', help=f'some of {", ".join(GROUPS)} (default: all)')
    parser.add_argument('--seed', type=int, default=0)
    parser.add_argument('--keep', type=Path, metavar='DIR', help="keep each trial's files and report here")
    options = parser.parse_args()
    trials = (trial for name in options.groups or GROUPS for trial in GROUPS[name](np.random.default_rng(options.seed)))
    scores = []
    with tempfile.TemporaryDirectory() as scratch, reusing_workers():
        os.environ['MMDEPLOY_PARITY_CACHE'] = str(Path(scratch, 'cache'))
        for number, trial in enumerate(trials):
            folder = (options.keep or Path(scratch)) / f'{number:03d}'
            folder.mkdir(parents=True, exist_ok=True)
            scores.append(score(trial, folder))
            print(f'Trial {number}: {dict(trial.planted)} {scores[-1]}', flush=True)
    print(tables(scores))


if __name__ == '__main__':
    main()
