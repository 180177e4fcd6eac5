"""Each cause, planted in a model and found in the real simulator."""

import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from examples.similarity import Similarity, convolution, pairs, pictures
from tests.tensor_cases import (
    IMAGENET,
    Net,
    TensorCase,
    calibration_pixels,
    chain,
    each,
    finding,
    fused_head,
    images,
    miscounted_pool,
    nhwc,
    op,
    outlier_channel,
    plain,
    two_way,
)

pytestmark = pytest.mark.slow


ALIVE = torch.tensor([1.0, 1, 0, 1]).view(4, 1, 1)


def mean(x):
    return x.mean((2, 3), keepdim=True)


def finite_overflow():
    """Dividing by an infinite sum gives zeros, and no NaN."""
    return chain(gain=30, norm=op(lambda x: x / ((x * x).sum(1, keepdim=True) + 1e4) * 1e3), head=convolution(8, 4))


def lost_guard():
    return chain(gate=op(lambda x: (x - 0.8).relu()), norm=op(lambda x: x / (x.sum(1, keepdim=True) + 1e-12)))


def slightly_lost_guard():
    """fp16 rounds the guard by a few percent, which is between the limits of a pass and of a failure."""
    return chain(head=convolution(8, 4), norm=op(lambda x: 1e-3 * (x.abs() + 1) / ((x - 50).relu() + 6.3e-7)))


def flat_variance():
    def deviation(x):
        return (mean(x * x) - mean(x) * mean(x)).relu().sqrt()

    return Net(lambda net, x: net.head(net.spread(x * 4 + 40)), spread=op(deviation), head=nn.Conv2d(3, 4, 1))


def overflow_then_lost_guard():
    net = finite_overflow()
    net.share = op(lambda x: (x * ALIVE).abs() / (mean((x * ALIVE).abs()) + 1e-12))
    return net


def normalised(picture):
    shift, scale = (np.float32(IMAGENET[key]).reshape(3, 1, 1) for key in ('mean', 'std'))
    return (picture * 255 - shift) / scale


NORMALISED = [dict(x=normalised(picture)) for picture in pictures(3)]
PAIRS = [dict(x=x, y=y) for x, y in zip(pictures(3), pictures(3, seed=1))]
GOOD = calibration_pixels()

# The model, how its case is written, and the place of each cause.
CASES = {
    'healthy fp16': (plain, dict(feed=each(lambda x: nhwc(np.rint(x * 255)).astype(np.uint8))), {}),
    'healthy int8': (plain, dict(calibration=GOOD), {}),
    'healthy similarity': (lambda: Similarity(1), dict(samples=pairs(3)), {}),
    'mean and std twice': (
        plain,
        dict(samples=NORMALISED, feed=each(nhwc), **IMAGENET),
        {'input_normalized_twice': 'x'},
    ),
    'divided, then cut to bytes': (
        plain,
        dict(feed=each(lambda x: nhwc(x).astype(np.uint8))),
        {'input_normalized_twice': 'x'},
    ),
    'never divided': (plain, dict(feed=each(lambda x: nhwc(x * 255)), std=None), {'input_not_normalized': 'x'}),
    'planes in an NHWC shape, as BGR': (
        plain,
        dict(feed=each(lambda x: (x[:, ::-1] * 255).reshape(1, 32, 48, 3))),
        {'input_layout': 'x', 'input_channel_order': 'x'},
    ),
    'inputs swapped': (
        two_way,
        dict(samples=PAIRS, feed=lambda sample: dict(x=nhwc(sample['y'] * 255), y=nhwc(sample['x'] * 255))),
        {'input_order': 'x, y'},
    ),
    'finite overflow': (finite_overflow, {}, {'fp16_overflow': 'norm'}),
    'lost guard': (lost_guard, {}, {'fp16_underflow': 'norm'}),
    'variance of a flat image': (flat_variance, {}, {'fp16_cancellation': 'spread (/spread/Sub'}),
    'overflow and underflow': (overflow_then_lost_guard, {}, {'fp16_overflow': 'norm', 'fp16_underflow': 'share'}),
    'fused head': (fused_head, dict(calibration=GOOD), {'shared_quant_scale': 'join (/join/Concat'}),
    'fused head on a chip without fp16': (
        fused_head,
        dict(calibration=GOOD, chip='rv1106'),
        {'shared_quant_scale': 'Concat'},
    ),
    'calibrated in 0..1': (plain, dict(calibration=[x / 255 for x in GOOD]), {'calibration_range_mismatch': 'x'}),
    'calibrated on one dim picture': (plain, dict(calibration=[GOOD[0] * 0.3]), {'calibration_too_small': 'x'}),
    'calibrated on BGR': (plain, dict(calibration=[x[:, ::-1] for x in GOOD]), {'calibration_channel_order': 'x'}),
    'fused head, calibrated in 0..1, fed BGR': (
        fused_head,
        dict(calibration=[x / 255 for x in GOOD], feed=each(lambda x: nhwc(x[:, ::-1] * 255))),
        {'shared_quant_scale': 'Concat', 'calibration_range_mismatch': 'x', 'input_channel_order': 'x'},
    ),
    'outlier channel': (outlier_channel, dict(calibration=GOOD), {'quant_sensitive_layer': 'middle'}),
    'faulty pool in int8': (miscounted_pool, dict(calibration=GOOD), {'operator_mismatch': 'pool'}),
}


@pytest.mark.parametrize('name', CASES)
def test_every_planted_cause_is_proven_and_no_other(name, tmp_path):
    make, options, expected = CASES[name]
    outcome = TensorCase.write(tmp_path, make, **options).check()
    assert outcome.exit_code == (1 if expected else 0)
    assert {found['id']: found['status'] for found in outcome.stage['causes']} == dict.fromkeys(expected, 'proven')
    assert not outcome.stage['unexplained']
    for cause, place in expected.items():
        found = finding(outcome, cause)
        assert place in found['where']
        assert found['experiment']['gap_without']['max_relative_l2'] <= outcome.stage['tolerance']['max_relative_l2']
    if name == 'finite overflow':
        assert not outcome.stage['summary']['non_finite_samples']
        assert [layer['module'] for layer in outcome.stage['layers'] if layer['departs']] == ['norm']


def test_a_faulty_operator_comes_with_a_reproducer_that_fails_alone(tmp_path):
    outcome = TensorCase.write(tmp_path, miscounted_pool).check()
    assert outcome.causes() == {'operator_mismatch'}
    path = next(item['path'] for item in outcome.stage['attachments'] if item['title'] == 'Reproducer')
    with zipfile.ZipFile(outcome.report_dir / path) as archive:
        archive.extractall(tmp_path)
    assert [node.op_type for node in onnx.load(tmp_path / 'reproducer/model.onnx').graph.node] == ['AveragePool']
    script = subprocess.run([sys.executable, 'reproducer/reproduce.py'], cwd=tmp_path, capture_output=True, text=True)
    assert script.returncode == 1
    assert 'Relative L2 error against ONNX Runtime: 0.' in script.stdout


def test_an_accepted_cause_hides_no_other(tmp_path):
    case = TensorCase.write(tmp_path, finite_overflow, feed=each(lambda x: nhwc(x[:, ::-1] * 255)))
    outcome = case.check('--accept', 'fp16_overflow')
    assert outcome.exit_code == 1
    assert (outcome.causes(), outcome.causes('accepted')) == ({'input_channel_order'}, {'fp16_overflow'})
    outcome = case.check('--accept', 'fp16_overflow', 'input_channel_order', '--no-explain')
    assert (outcome.exit_code, outcome.stage['accepted_loss'] > 0.5, outcome.stage['unexplained']) == (1, True, False)
    assert outcome.stage['summary']['max_relative_l2'] < 0.02


def test_an_undecided_gap_still_gets_its_cause(tmp_path):
    outcome = TensorCase.write(tmp_path, slightly_lost_guard).check()
    assert (outcome.exit_code, outcome.causes()) == (3, {'fp16_underflow'})


def test_feeding_other_pictures_is_no_known_cause(tmp_path):
    outcome = TensorCase.write(tmp_path, plain, feed=each(lambda x: nhwc(x[..., ::-1] * 255))).check()
    assert (outcome.exit_code, outcome.stage['causes'], outcome.stage['unexplained']) == (1, [], True)
    assert any('no known fault' in note for note in outcome.stage['notes'])


def test_samples_that_calibrated_the_model_prove_nothing(tmp_path):
    case = TensorCase.write(tmp_path, plain, calibration=[*GOOD, images()[0]['x'] * 255])
    outcome = case.check()
    assert (outcome.exit_code, outcome.stage['left_out']) == (0, ['input_0.npz'])
    assert case.check(inputs='input_0.npz').exit_code == 3
