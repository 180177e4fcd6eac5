import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmdeploy_parity.compare.tensors import judge_tensors, summarise_tensors
from mmdeploy_parity.report.wording import describe_gap
from mmdeploy_parity.settings import Tolerance


def judge(reference, converted, precision='int8'):
    """Judge one output, given for each sample."""
    summary = summarise_tensors([[np.asarray(a)] for a in reference], [[np.asarray(a)] for a in converted], ['out'])
    assert 'NaN' not in summary.model_dump_json()
    assert describe_gap(summary)
    return judge_tensors(summary, Tolerance.for_precision(precision))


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


def test_one_bad_sample_is_not_averaged_away():
    assert judge([[1.0]] * 200, [[1.0]] * 199 + [[1.2]])[0] == 'fail'


def test_labels_count_by_the_share_that_differs():
    labels = np.full((1, 100), 80)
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
