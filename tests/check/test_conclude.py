"""The rule of the verdict, on plain arrays."""

import numpy as np
import pytest

from mmdeploy_parity.check.conclude import conclude
from mmdeploy_parity.check.interfaces import ConvertedModel
from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.tensors import TensorComparator
from mmdeploy_parity.explain.explanation import Explanation
from mmdeploy_parity.results.accuracy import Accuracy, Scores
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.results.report import Limit
from mmdeploy_parity.settings import Tolerance

STAGE = ConvertedModel('any', 'fp32', []).blank_result('Any', 'to_backend')
RAMP = np.arange(1, 9, dtype=np.float32)
FAILED, DOUBTED = Limit(verdict='fail', reason='A probe fails.'), Limit(verdict='inconclusive', reason='Who knows.')


def judged(converted, reference=RAMP):
    return TensorComparator(Criteria(), ['y']).judge(['a'], dict(a=[reference]), dict(a=[converted]))


SAME, OTHER, BLANK = judged(RAMP), judged(RAMP[::-1]), judged(0 * RAMP, 0 * RAMP)


def explained(*statuses, unexplained=False):
    return Explanation([Finding(id='x', status=status, where='') for status in statuses], unexplained=unexplained)


@pytest.mark.parametrize(
    ('judgement', 'limits', 'verdict', 'reason'),
    [
        (SAME, [], 'pass', SAME.reason),
        (SAME, [DOUBTED], 'inconclusive', DOUBTED.reason),
        (SAME, [DOUBTED, FAILED], 'fail', FAILED.reason),
        (OTHER, [DOUBTED], 'fail', OTHER.reason),
        (OTHER, [FAILED], 'fail', OTHER.reason),
        (BLANK, [], 'inconclusive', BLANK.reason),
        (BLANK, [FAILED], 'fail', FAILED.reason),
    ],
)
def test_the_worst_verdict_wins_and_gives_its_reason(judgement, limits, verdict, reason):
    result = conclude(STAGE, judgement, limits)
    assert (result.verdict, result.reason, result.limits) == (verdict, reason, limits)


def test_a_sample_without_a_result_is_the_first_reason():
    assert conclude(STAGE, OTHER, failure=FAILED).reason == FAILED.reason
    assert conclude(STAGE, SAME, failure=FAILED).verdict == 'fail'


@pytest.mark.parametrize(
    ('judgement', 'limits', 'explanation', 'unexplained'),
    [
        (SAME, [], None, False),
        (SAME, [], explained(unexplained=True), False),
        (OTHER, [], None, True),
        (OTHER, [], explained('proven'), False),
        (OTHER, [], explained('proven', unexplained=True), True),
        (OTHER, [], explained('suspected', 'accepted'), True),
        (SAME, [FAILED], None, True),
        (SAME, [FAILED], explained('proven'), False),
    ],
)
def test_only_a_proof_explains_a_failure(judgement, limits, explanation, unexplained):
    assert conclude(STAGE, judgement, limits, explanation).unexplained is unexplained


def test_a_gap_that_an_accepted_cause_may_yet_account_for_is_no_failure():
    result = conclude(STAGE, OTHER, awaited=['fp16_overflow'])
    assert (result.verdict, 'fp16_overflow' in result.reason) == ('inconclusive', True)
    assert conclude(STAGE, OTHER, [FAILED], awaited=['fp16_overflow']).verdict == 'fail'
    assert conclude(STAGE, SAME, awaited=['fp16_overflow']).verdict == 'pass'


@pytest.mark.parametrize(('drops', 'verdict'), [([0.005], 'pass'), ([0.005, 0.02], 'fail'), ([], 'inconclusive')])
def test_the_gate_on_map(drops, verdict):
    accuracy = [Accuracy(metric='bbox', images=9, models=[], drop=drop) for drop in drops]
    assert conclude(STAGE.model_copy(update=dict(accuracy=accuracy, max_map_drop=0.01)), SAME).verdict == verdict


@pytest.mark.parametrize(
    ('precision', 'images', 'interval', 'verdict'),
    [
        ('int8', 50, (0.06, 0.1), 'fail'),
        ('int8', 50, (0.02, 0.1), 'inconclusive'),
        ('int8', 50, (0.0, 0.02), 'pass'),
        ('int8', 9, (0.06, 0.1), 'pass'),
        ('fp32', 50, (0.06, 0.1), 'pass'),
    ],
)
def test_reduced_precision_may_not_cost_a_tenth_of_the_labelled_map(precision, images, interval, verdict):
    reference = Scores(model='PyTorch', map=0.4)
    row = Accuracy(metric='bbox', images=images, models=[reference], drop=np.mean(interval), drop_interval=interval)
    stage = STAGE.model_copy(update=dict(accuracy=[row], tolerance=Tolerance.for_precision(precision)))
    assert conclude(stage, SAME).verdict == verdict


def test_a_result_does_not_change_with_the_explanation_that_it_was_made_from():
    explanation = explained('proven')
    result = conclude(STAGE, OTHER, explanation=explanation)
    explanation.findings[0].status = 'accepted'
    assert (result.causes[0].status, STAGE.verdict, STAGE.causes) == ('proven', 'inconclusive', [])
