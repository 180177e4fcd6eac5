"""The parts of the score that decide what counts as right."""

import json

import numpy as np
import pytest

from benchmarks.published.builds import Build
from benchmarks.published.losses import plain_loss
from benchmarks.published.tables import tables


def found(*lefts):
    boxes = np.float32([[left, 0, left + 10, 10] for left in lefts])
    return [dict(boxes=boxes, scores=np.full(len(lefts), 0.9), labels=np.zeros(len(lefts), int))]


@pytest.mark.parametrize(('lefts', 'loss'), [((1, 51), 0), ((0,), 0.5), ((0, 50, 100, 150), 0.5)])
def test_lost_and_invented_objects_both_count(lefts, loss):
    assert plain_loss('detection', found(0, 50), found(*lefts)) == (loss, 2)


def test_the_tables_show_a_false_pass_and_a_wrong_proof(tmp_path):
    plain = dict(loss=0.5, results=10, allclose=False, cosine=0.5, analysed_cosine=1)
    fix = dict(proven=['input_mean_std'], verdict='pass', loss=0.4)
    stored = dict(
        int8=dict(plain=plain, check=dict(verdict='pass')),
        fp16_reversed_colours=dict(plain=plain, check=dict(verdict='fail'), fix=fix),
        fp16={},
    )
    builds = [Build(tmp_path, 'yolov8n', kind) for kind in stored]
    for build in builds:
        build.folder.mkdir(parents=True)
        for step, result in stored[build.kind].items():
            (build.folder / f'{step}.json').write_text(json.dumps(result))
    text = tables(builds)
    assert '| 1 harmed, with the right settings | 1 / 0 / 0 | 0 / 0 / 1 | 0 / 0 / 1 | 1 / 0 / 0 |' in text
    assert '| `fp16_reversed_colours` | 1 | 0 | 1 | 1 | 0 |' in text
