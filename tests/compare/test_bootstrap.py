"""The bootstrap's mAP is the evaluator's, on every draw of images."""

import json

import numpy as np
import pytest

from mmdeploy_parity.compare.bootstrap import drop_interval, weighted_map
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.samples.datasets import Annotations
from mmdeploy_parity.tasks.detection.evaluator import Evaluator
from tests.zoo import ZOO

COCO = json.loads((ZOO / 'annotations.json').read_text())


def noisy_truth(image, spread):
    rng = np.random.default_rng(image)
    rows = [row for row in COCO['annotations'] if row['image_id'] == image] * 2
    boxes = np.array([[x, y, x + width, y + height] for x, y, width, height in (row['bbox'] for row in rows)], float)
    labels = np.array([row['category_id'] - 1 for row in rows])
    return Detections(boxes + rng.normal(0, spread, boxes.shape), rng.random(len(rows)), labels)


def evaluate(images, spread, folder):
    """Score a draw of images, in which one may come several times."""
    content = dict(categories=COCO['categories'], images=[], annotations=[])
    for number, image in enumerate(images):
        content['images'].append(dict(COCO['images'][image - 1], id=number))
        content['annotations'] += [
            dict(row, image_id=number) for row in COCO['annotations'] if row['image_id'] == image
        ]
    for number, row in enumerate(content['annotations'], 1):
        row['id'] = number
    (folder / 'draw.json').write_text(json.dumps(content))
    found = {number: noisy_truth(image, spread) for number, image in enumerate(images)}
    return Evaluator(Annotations(folder / 'draw.json', {}), ['box', 'disc', 'wedge']).evaluate('model', found, 'bbox')


@pytest.mark.parametrize('seed', range(3))
def test_a_weighted_draw_scores_as_the_same_draw_does_in_the_evaluator(seed, tmp_path):
    whole = evaluate(range(1, 25), 3, tmp_path)
    weights = np.random.default_rng(seed).multinomial(24, [1 / 24] * 24)
    drawn = evaluate(np.repeat(range(1, 25), weights).tolist(), 3, tmp_path)
    assert weighted_map(whole.matches, weights[None])[0] == pytest.approx(drawn.scores.map, abs=1e-9)


def test_the_interval_tells_a_worse_model_from_the_same_one(tmp_path):
    good, bad = (evaluate(range(1, 25), spread, tmp_path) for spread in (1, 4))
    low, high = drop_interval(good.matches, bad.matches)
    assert 0 < low < good.scores.map - bad.scores.map < high
    assert drop_interval(good.matches, good.matches) == (0, 0)
