import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mmdeploy_parity.compare.suggestion import suggest_task
from mmdeploy_parity.compare.tensor_rules import judge_tensors
from mmdeploy_parity.compare.tensors import summarise_tensors
from mmdeploy_parity.report.wording import describe_gap
from mmdeploy_parity.settings import Tolerance


def judge(reference, converted, precision='int8', squashed_by=None, **limits):
    """Judge one output, given for each sample."""
    sides = ([[np.asarray(array)] for array in side] for side in (reference, converted))
    summary = summarise_tensors(*sides, ['out'], squashed_by={'out': squashed_by})
    assert 'NaN' not in summary.model_dump_json()
    assert describe_gap(summary)
    judgement = judge_tensors(summary, Tolerance.for_precision(precision, Tolerance(**limits)))
    return judgement.verdict, judgement.reason


def quantised(array):
    step = np.ptp(array) / 255
    return np.rint(array / step) * step


@given(st.integers(0, 99), st.integers(1, 80), st.sampled_from([1, 30, 500]), st.booleans(), st.booleans())
def test_scores_lost_beside_boxes_fail_in_any_layout(seed, classes, anchors, sparse, transposed):
    rng = np.random.default_rng(seed)
    scores = rng.uniform(0.3, 0.9, (1, classes, anchors))
    if sparse:
        scores.flat[1:] *= 0.001
    fused = np.concatenate([rng.uniform(200, 640, (1, 4, anchors)), scores], 1)
    fused = fused.transpose(0, 2, 1) if transposed else fused
    verdict, reason = judge([fused], [quantised(fused)])
    assert verdict == 'fail'
    assert 'agrees as a whole' in reason
    assert judge([fused], [fused.astype(np.float16)], 'fp16')[0] == 'pass'


@given(st.integers(0, 500))
@example(154)
def test_weak_and_dead_channels_raise_no_alarm(seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(rng.uniform(-5, 1, (1, 64, 1, 1)), 1, (1, 64, 8, 8))
    noisy = features + rng.normal(0, 0.02, features.shape)
    assert judge([features.clip(0)], [quantised(noisy.clip(0))])[0] == 'pass'


def test_the_tail_of_a_softmax_raises_no_alarm():
    probabilities = np.array([[0.97, 0.02, 0.006, 0.003, 0.001]])
    assert judge([probabilities], [quantised(probabilities)])[0] == 'pass'


def test_one_wrong_channel_among_many_fails():
    reference = np.random.default_rng(0).normal(size=(1, 256, 8, 8))
    converted = reference.copy()
    converted[0, 77] = 0
    verdict, reason = judge([reference], [converted])
    assert verdict == 'fail'
    assert 'out[:, 77]' in reason


def test_scores_that_should_be_near_zero_are_still_judged():
    reference = np.concatenate([np.full((1, 4, 50), 300.0), np.full((1, 2, 50), 1e-5)], 1)
    assert judge([reference], [np.where(reference < 1, 0.0, reference)])[0] == 'pass'
    assert judge([reference], [np.where(reference < 1, 0.9, reference)])[0] == 'fail'


def test_a_distance_of_zero_is_measured_against_the_other_samples():
    assert judge([[0.3], [0.2], [0.0]], [[0.3], [0.2], [2e-4]], 'fp16')[0] == 'pass'
    assert judge([[0.3], [0.2], [0.0]], [[0.3], [0.2], [2e-2]], 'fp16')[0] == 'fail'


def test_more_samples_do_not_flip_a_pass():
    rng = np.random.default_rng(0)
    reference = rng.normal(size=(400, 1, 50))
    converted = reference + rng.normal(size=reference.shape) * 0.007 * rng.lognormal(0, 0.6, (400, 1, 1))
    assert {judge(reference[:count], converted[:count], 'fp16')[0] for count in (5, 50, 400)} == {'pass'}


def test_one_ruined_sample_is_not_averaged_away_in_floating_point():
    reference = np.random.default_rng(0).normal(size=(4000, 1, 4))
    converted = reference * (np.arange(4000) != 7)[:, None, None]
    verdict, reason = judge(reference, converted, 'fp16')
    assert verdict == 'fail'
    assert 'on 7' in reason


def test_a_limit_that_the_user_sets_holds_for_every_sample():
    reference, converted = [[1.5]] * 200, [[1.5]] * 199 + [[1.8]]
    assert judge(reference, converted)[0] == 'pass'
    assert judge(reference, converted, max_relative_l2=0.1)[0] == 'fail'
    assert judge(reference, converted, max_relative_l2=0.21)[0] == 'pass'


@pytest.mark.parametrize('precision', ['fp16', 'int8'])
def test_a_model_that_ignores_its_input_fails_behind_an_offset(precision):
    rng = np.random.default_rng(0)
    mean_shape = rng.uniform(200, 440, (1, 136))
    reference, converted = (mean_shape + rng.normal(0, spread, (20, 1, 136)) for spread in (4.9, 0.06))
    verdict, reason = judge(reference, converted, precision)
    assert verdict == 'fail'
    assert 'barely follows the input' in reason
    assert judge(reference, reference + rng.normal(0, 0.2, reference.shape), precision)[0] == 'pass'


@pytest.mark.parametrize('dtype', [np.int64, np.float32])
@pytest.mark.parametrize('precision', ['fp32', 'fp16', 'int8'])
def test_a_mask_without_its_foreground_fails_and_one_tied_pixel_does_not(dtype, precision):
    mask = np.zeros((1, 128, 128), dtype)
    mask[0, :10, :10] = 1
    assert judge([mask] * 3, [mask * 0] * 3, precision)[0] == 'fail'
    tied = mask.copy()
    tied[0, 10, 0] = 1
    assert judge([mask] * 3, [mask, mask, tied], precision)[0] == 'pass'


@pytest.mark.parametrize('dtype', [np.int64, np.float32])
@pytest.mark.parametrize('precision', ['fp32', 'fp16', 'int8'])
def test_one_label_in_a_hundred_may_be_a_tie(dtype, precision):
    labels = np.random.default_rng(0).integers(1000, size=(100, 1)).astype(dtype)
    assert judge(labels, np.where(np.arange(100)[:, None] == 3, 999 - labels, labels), precision)[0] == 'pass'
    assert judge(labels, labels + 1, precision)[0] == 'fail'


def test_pixels_that_round_the_other_way_are_no_labels():
    rng = np.random.default_rng(0)
    image = rng.integers(1, 255, (1, 3, 32, 32))
    assert judge([image], [image + rng.integers(-1, 2, image.shape)], 'fp16')[0] == 'pass'


@pytest.mark.parametrize('largest', [0.02, 0.99])
def test_small_errors_in_a_sigmoid_raise_no_alarm(largest):
    rng = np.random.default_rng(0)
    reference = rng.uniform(0, 0.004, (30, 1, 10))
    reference[::3, 0, 2] = largest
    converted = np.abs(reference + rng.uniform(-0.0018, 0.0018, reference.shape))
    assert judge(reference, converted, 'fp16', 'Sigmoid')[0] == 'pass'
    assert judge(reference, reference * 0, 'fp16', 'Sigmoid')[0] == 'fail'


def test_int8_error_that_only_the_task_can_call_is_inconclusive():
    rng = np.random.default_rng(0)
    reference = rng.normal(size=(20, 1, 1000))
    verdicts = [judge(reference, reference + rng.normal(0, noise, reference.shape)) for noise in (0.02, 0.2, 0.8)]
    assert [verdict for verdict, _ in verdicts] == ['pass', 'inconclusive', 'fail']
    assert '--task' in verdicts[1][1]


def test_a_coarse_step_in_logits_over_a_deep_background_does_not_pass():
    logits = np.random.default_rng(0).uniform(-400, 6, (6, 1, 5000))
    assert judge(logits, quantised(logits))[0] == 'inconclusive'


@pytest.mark.parametrize(
    ('shapes', 'squashed_by', 'task'),
    [
        ([(1, 1000)], None, 'classification'),
        ([(1, 512)], None, 'embedding'),
        ([(1, 40, 6625)], 'Softmax', 'text'),
        ([(1, 1, 320, 320)], 'Sigmoid', 'segmentation'),
        ([(1, 17, 64, 48)], None, 'keypoints'),
        ([(1, 17, 384), (1, 17, 512)], None, 'keypoints'),
        ([(1, 84, 8400)], None, 'detection'),
        ([(1, 4420, 2), (1, 4420, 4)], None, 'detection'),
        ([(1, 3, 256, 256)], None, None),
        ([(1,)], None, None),
    ],
)
def test_outputs_suggest_a_task(shapes, squashed_by, task):
    assert suggest_task([np.zeros(shape) for shape in shapes], [squashed_by] * len(shapes)) == task


def test_labels_count_by_the_share_that_differs():
    labels = 80 + np.arange(100)[None] % 7
    assert judge([labels], [labels + (np.arange(100) < 20)])[0] == 'fail'
    assert judge([labels], [labels * (np.arange(100) > 2)])[0] == 'pass'


@pytest.mark.parametrize(
    ('reference', 'converted', 'verdict'),
    [
        ([1.0, 2.0], [1.0, np.nan], 'fail'),
        ([1.0, np.inf], [1.0, np.inf], 'fail'),
        ([1.0, 2.0], [2.0, 4.0], 'fail'),
        ([1.0, 2.0], [], 'fail'),
        ([0.0, 0.0], [0.0, 0.1], 'fail'),
        (np.ones((2, 3)), np.ones((3, 2)), 'fail'),
        (np.ones((1, 3)), np.ones((1, 3, 1, 1)), 'pass'),
        (0.5, [0.5], 'pass'),
        ([], [], 'inconclusive'),
        ([0.0], [0.0], 'inconclusive'),
    ],
)
def test_edges(reference, converted, verdict):
    assert judge([reference], [converted])[0] == verdict
