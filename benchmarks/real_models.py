"""Judge recorded outputs of real models, and set each verdict beside the loss that a plain count gives.

Usage: python benchmarks/real_models.py FOLDER SET

FOLDER has a folder for each model. Its info.json gives "task", "decode" (FILE.py:FUNCTION or null) and "sets", each a
list of samples with "name", "height" and "width". Its recorded/SET/ has onnx.npz and an .npz for each build, whose name
begins with its precision, with the keys <sample>_<output>. The builds fp16 and int8 are those with the right settings.
"""

from __future__ import annotations

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from mmdeploy_parity.compare.boxes import box_iou
from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.detections import DetectionComparator
from mmdeploy_parity.compare.kinds import TASK_COMPARATORS
from mmdeploy_parity.compare.measures.base import View
from mmdeploy_parity.compare.tensors import TensorComparator
from mmdeploy_parity.graph.probabilities import squashing_operators
from mmdeploy_parity.settings import Tolerance
from mmdeploy_parity.tasks.meaning import Meaning

VERDICTS = ('pass', 'inconclusive', 'fail')


def load(file: Path) -> list[list[np.ndarray]]:
    with np.load(file) as arrays:
        keys = sorted(tuple(map(int, key.split('_'))) for key in arrays)
        return [[arrays['{}_{}'.format(*key)] for key in row] for _, row in groupby(keys, key=lambda key: key[0])]


def unmatched(sure: Sequence, others: Sequence) -> float:
    """Return the share of the boxes from score 0.5 up that the other side does not find from 0.3 up."""
    found = []
    for ours, theirs in zip(sure, others):
        same = (box_iou(ours.boxes[:, None], theirs.boxes) > 0.5) & (ours.labels[:, None] == theirs.labels)
        found += (same & (theirs.scores >= 0.3)).any(axis=1)[ours.scores >= 0.5].tolist()
    return 1 - float(np.mean(found or [1]))


def plain_loss(task: str, reference: Sequence, converted: Sequence) -> float:
    """Count what has changed, with no tie excused and none of the product's rules."""
    if task == 'detection':
        return max(unmatched(reference, converted), unmatched(converted, reference))
    ours, theirs = (np.concatenate([result[0] for result in side]) for side in (reference, converted))
    if task == 'classification':
        return float(np.mean(ours.argmax(1) != theirs.argmax(1)))
    if task == 'segmentation':
        return float(np.sum((ours > 0.5) != (theirs > 0.5)) / np.sum((ours > 0.5) | (theirs > 0.5)))
    if task == 'keypoints':
        diagonals = np.linalg.norm(np.ptp(ours, axis=1, keepdims=True), axis=2)
        return float(np.mean(np.linalg.norm(ours - theirs, axis=2) > 0.05 * diagonals))
    if task == 'text':
        texts = [[[id for id, _ in groupby(row) if id] for row in side.argmax(2)] for side in (ours, theirs)]
        return float(np.mean([one != other for one, other in zip(*texts)]))
    units = [side / np.linalg.norm(side, axis=1, keepdims=True) for side in (ours, theirs)]
    nearest = [(side @ side.T - 2 * np.eye(len(side))).argmax(1) for side in units]
    return float(np.mean(nearest[0] != nearest[1]))


def plain_verdicts(reference: Sequence, converted: Sequence) -> dict[str, str]:
    """Apply the two usual checks to every output of every sample."""
    pairs = [(a.ravel(), b.ravel()) for ours, theirs in zip(reference, converted) for a, b in zip(ours, theirs)]
    is_close = all(np.allclose(b, a, rtol=1e-3, atol=1e-3) for a, b in pairs)
    is_alike = all(a @ b >= 0.99 * np.linalg.norm(a) * np.linalg.norm(b) for a, b in pairs)
    return {'allclose': 'pass' if is_close else 'fail', 'cosine': 'pass' if is_alike else 'fail'}


def judge_model(folder: Path, info: dict[str, Any], samples: str) -> dict[str, tuple[float, dict[str, str]]]:
    """Return each build's loss, and its verdict under each rule."""
    task, names = info['task'], [sample['name'] for sample in info['sets'][samples]]
    meaning = Meaning(task, info['decode'] and str(folder / info['decode']))
    views = [View((sample['height'], sample['width'])) for sample in info['sets'][samples]]
    graph = onnx.load(folder / 'model.onnx').graph
    outputs = [output.name for output in graph.output]
    raw_reference = load(folder / 'recorded' / samples / 'onnx.npz')
    reference = list(map(meaning.read, raw_reference, views))
    results = {}
    for file in sorted(folder.glob(f'recorded/{samples}/[fi]*.npz')):
        raw, precision = load(file), 'int8' if file.stem.startswith('int8') else 'fp16'
        converted = list(map(meaning.read, raw, views))
        comparator = TASK_COMPARATORS.get(task, DetectionComparator)
        by_task = comparator(Criteria(Tolerance.for_precision(precision, task=task)))
        as_tensors = TensorComparator(Criteria(Tolerance.for_precision(precision)), outputs, squashing_operators(graph))
        results[file.stem] = (
            plain_loss(task, reference, converted),
            {
                'by task': by_task.judge(names, dict(zip(names, reference)), dict(zip(names, converted))).verdict,
                'no task': as_tensors.judge(names, dict(zip(names, raw_reference)), dict(zip(names, raw))).verdict,
                **plain_verdicts(raw_reference, raw),
            },
        )
    return results


def main(root: Path, samples: str) -> None:
    counts: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for file in sorted(root.glob('*/info.json')):
        info = json.loads(file.read_bytes())
        if samples not in info['sets']:
            continue
        for build, (loss, verdicts) in judge_model(file.parent, info, samples).items():
            print(f'{file.parent.name:18} {build:25} loses {loss:6.1%}  {verdicts}')
            kind = 'harmed' if loss >= 0.1 else f'healthy {build}' if build in ('fp16', 'int8') else 'harmless mistake'
            for rule, verdict in verdicts.items():
                counts[kind, rule][verdict] += 1
    for (kind, rule), count in sorted(counts.items()):
        print(f'{kind:17} {rule}:', ', '.join(f'{count[verdict]} {verdict}' for verdict in VERDICTS))


if __name__ == '__main__':
    main(Path(sys.argv[1]), sys.argv[2])
