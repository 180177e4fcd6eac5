from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.detections import judge, summarise
from mmdeploy_parity.compare.matching import compare_image
from mmdeploy_parity.detections import Detections, Mask
from mmdeploy_parity.results.detections import SelectionRules
from mmdeploy_parity.settings import Tolerance

FP32 = Criteria(rules=SelectionRules(score_floor=0.05, nms_iou=0.5))
ANCHOR = (500, 500, 560, 560, 0.99, 0)


def detections(*rows, suppressed=()):
    table = np.array(rows, np.float32).reshape(-1, 6)
    losers = detections(*suppressed) if suppressed else None
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int64), suppressed=losers)


def outcomes(reference, converted, criteria=FP32):
    return sorted(match.outcome for match in compare_image(reference, converted, criteria).matches)


def verdict(reference, converted, criteria=FP32):
    return judge(summarise([compare_image(reference, converted, criteria)], criteria), criteria)[0]


# A small canvas and few distinct values, so that overlaps, duplicates, ties and boxes with no area are common.
any_row = st.builds(
    lambda x, y, width, height, score, label: (x, y, x + width, y + height, score, label),
    *[st.integers(0, 8)] * 2,
    *[st.sampled_from([0, 0.25, 10, 11, 20, 24])] * 2,
    st.sampled_from([0.05, 0.2995, 0.3, 0.3005, 0.6, 0.6005, 1.0]) | st.floats(0, 1),
    st.integers(0, 1),
)
any_rows = st.lists(any_row, max_size=10)
any_criteria = st.builds(
    Criteria,
    tolerance=st.sampled_from(['fp32', 'fp16', 'int8']).map(Tolerance.for_precision),
    score_threshold=st.sampled_from([0, 0.3]),
    rules=st.sampled_from([SelectionRules(), FP32.rules, SelectionRules(max_count=3, nms_iou=0.6)]),
)
confident = st.floats(0.35, 0.95)
rounding = st.floats(1e-6, 4e-4)


@given(any_rows, any_rows, any_criteria, st.randoms(use_true_random=False))
def test_order_does_not_matter(ours, theirs, criteria, random):
    shuffled = [detections(*random.sample(rows, len(rows))) for rows in (ours, theirs)]
    expected = compare_image(detections(*ours), detections(*theirs), criteria)
    assert compare_image(*shuffled, criteria).box_results() == expected.box_results()


@given(any_rows, any_criteria)
def test_a_set_agrees_with_itself(rows, criteria):
    found = detections(*rows)
    assert outcomes(found, found, criteria) == ['matched'] * (found.scores >= criteria.score_threshold).sum()


@given(any_rows, any_rows, any_criteria)
def test_every_box_is_accounted_for_once(ours, theirs, criteria):
    comparison = compare_image(detections(*ours), detections(*theirs), criteria)
    for side, rows in (('reference', ours), ('converted', theirs)):
        scores = getattr(comparison, side).scores
        used = [getattr(match, side) for match in comparison.matches if getattr(match, side) is not None]
        assert len(scores) == len(rows)
        assert len(used) == len(set(used))
        assert set(used) >= set(np.flatnonzero(scores >= criteria.score_threshold))


@given(rounding, rounding, st.booleans())
def test_rounding_across_the_verdicts_threshold_is_borderline(above, below, swap):
    sides = [detections(ANCHOR, (0, 0, 50, 50, score, 0)) for score in (0.3 + above, 0.3 - below)]
    assert outcomes(*sides[:: -1 if swap else 1]) == ['borderline', 'matched']


@given(rounding, st.booleans())
def test_rounding_across_the_detectors_own_threshold_is_borderline(above, swap):
    criteria = Criteria(rules=SelectionRules(score_floor=0.4))
    sides = [detections(ANCHOR, (0, 0, 50, 50, 0.4 + above, 0)), detections(ANCHOR)]
    assert outcomes(*sides[:: -1 if swap else 1], criteria) == ['borderline', 'matched']


@given(confident, st.floats(0, 5e-6))
def test_a_tie_at_top_k_is_borderline_only_when_the_list_is_full(score, gap):
    ours, theirs = detections(ANCHOR, (0, 0, 50, 50, score, 0)), detections(ANCHOR, (99, 0, 150, 50, score + gap, 0))
    full, roomy = (Criteria(rules=SelectionRules(max_count=count)) for count in (2, 3))
    assert outcomes(ours, theirs, full) == ['borderline', 'borderline', 'matched']
    assert outcomes(ours, theirs, roomy) == ['extra', 'matched', 'missing']


@given(confident, st.floats(1, 12), st.floats(0, 5e-6))
def test_the_other_winner_of_an_nms_tie_is_borderline(score, shift, gap):
    winner, loser = (0, 0, 50, 50, score, 0), (shift, 0, 50 + shift, 50, score - gap, 0)
    reference, converted = detections(ANCHOR, winner, suppressed=[loser]), detections(ANCHOR, loser)
    assert outcomes(reference, converted) == ['borderline', 'matched']
    assert verdict(reference, converted) == 'pass'


@given(confident, st.floats(1, 12), st.sampled_from([None, 0.01, 0.2]))
def test_a_shift_with_an_equal_score_is_no_tie(score, shift, lead):
    moved = (shift, 0, 50 + shift, 50)
    losers = [(*moved, score - lead, 0)] if lead else ()
    reference = detections(ANCHOR, (0, 0, 50, 50, score, 0), suppressed=losers)
    converted = detections(ANCHOR, (*moved, score, 0))
    assert outcomes(reference, converted) == ['matched', 'shifted']
    assert verdict(reference, converted) == 'fail'


@pytest.mark.parametrize(('overlap', 'outcome'), [(50.02, 'borderline'), (60, 'extra')])
def test_an_overlap_at_the_nms_limit_is_borderline(overlap, outcome):
    strong, weak = (0, 0, 100, 100, 0.9, 0), (0, 0, 100, overlap, 0.6, 0)
    assert set(outcomes(detections(strong, suppressed=[weak]), detections(strong, weak))) == {'matched', outcome}


@pytest.mark.parametrize(
    ('row', 'expected'),
    [
        ((0.4, 0, 50, 50, 0.8009, 0), ['matched']),
        ((0.6, 0, 50, 50, 0.8, 0), ['shifted']),
        ((0, 0, 50, 50, 0.802, 0), ['rescored']),
        ((0, 0, 50, 50, 0.1, 0), ['rescored']),
        ((0, 0, 50, 50, 0.8, 1), ['relabelled']),
        ((30, 0, 80, 50, 0.8, 0), ['extra', 'missing']),
    ],
)
def test_each_kind_of_difference_has_its_name(row, expected):
    assert outcomes(detections((0, 0, 50, 50, 0.8, 0)), detections(row)) == expected


@pytest.mark.parametrize(('changed', 'outcome'), [(0, 'matched'), (1, 'borderline'), (5, 'shifted')])
def test_masks_count(changed, outcome):
    def with_mask(area):
        return replace(detections(ANCHOR), masks=(Mask.from_bitmap(np.arange(100).reshape(10, 10) < area),))

    assert outcomes(with_mask(50), with_mask(50 - changed)) == [outcome]


def test_one_empty_side_fails_and_two_prove_nothing():
    assert verdict(detections(), detections()) == 'inconclusive'
    assert verdict(detections(ANCHOR), detections()) == verdict(detections(), detections(ANCHOR)) == 'fail'


@given(st.integers(0, 4), st.sampled_from([np.nan, np.inf, -np.inf]))
def test_a_non_finite_value_fails_even_below_the_threshold(column, value):
    row = [0, 0, 50, 50, 0.1, 0]
    row[column] = value
    assert verdict(detections(ANCHOR), detections(ANCHOR, row)) == 'fail'
