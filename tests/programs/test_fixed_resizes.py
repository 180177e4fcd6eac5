"""The contract and infer.py for mmdet's FixScaleResize and FixShapeResize."""

import numpy as np
import pytest
from mmdet.datasets import transforms

from mmdeploy_parity.programs.from_configs.pipeline import read_steps
from tests.programs.test_script import attachment, script_of
from tests.zoo import FEW_IMAGES, Case, scaled_pipeline

STEPS = dict(
    scale=dict(type='FixScaleResize', scale=(211, 150), keep_ratio=True),
    scale_by_pillow=dict(type='FixScaleResize', scale=(150, 211), keep_ratio=True, backend='pillow'),
    scale_stretched=dict(type='FixScaleResize', scale=(192, 160)),
    shape=dict(type='FixShapeResize', width=224, height=160, keep_ratio=True, pad_val=dict(img=114)),
    shape_stretched=dict(type='FixShapeResize', width=192, height=160, interpolation='area'),
)


@pytest.mark.parametrize('name', STEPS)
def test_the_feed_gives_mmdets_pixels_and_factor(name):
    options = dict(STEPS[name])
    transform, feed = getattr(transforms, options.pop('type'))(**options), read_steps([STEPS[name]])
    rng = np.random.default_rng(0)
    for size in rng.integers(20, 700, (60, 2)):
        image = rng.integers(0, 256, (*size, 3), np.uint8)
        expected = transform(dict(img=image))
        assert np.array_equal(feed.pixels(image), expected['img'])
        assert feed.place(image).factor == pytest.approx(expected['scale_factor'])


@pytest.mark.slow
@pytest.mark.parametrize(('name', 'words'), [('scale', 'edges rounded down'), ('shape', 'ratio of the first resize')])
def test_the_script_gives_pytorchs_boxes(exported, tmp_path, name, words):
    steps = [STEPS[name] if step['type'] == 'Resize' else step for step in scaled_pipeline('yolov3', (192, 192))]
    case = Case.of('yolov3').changed(
        tmp_path, model={'test_pipeline': steps, 'test_dataloader.dataset.pipeline': steps}
    )
    stage = case.check([exported('yolov3')], tmp_path / 'first', '--no-explain', images=FEW_IMAGES[:3]).stage
    assert words in attachment(stage, 'Input and output contract')
    flags = ('--no-explain', '--app', f'{script_of(stage)}:detect')
    outcome = case.check([exported('yolov3')], tmp_path / 'second', *flags, images=FEW_IMAGES)
    assert (outcome.stage['runtime'], outcome.stage['verdict']) == ('application', 'pass')
