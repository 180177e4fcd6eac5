"""The search for the smallest set of causes, on gaps whose answer is known by construction."""

from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.detections import DetectionComparator
from mmdeploy_parity.detections import Detections
from mmdeploy_parity.explain.causes.imitated import Suspect
from mmdeploy_parity.explain.imitating import ListedTrials, with_faults
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.explain.search import BoxTrials
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.settings import Tolerance

SAMPLES = [ImageSample(Path(str(index)), str(index)) for index in range(6)]


def boxes(shifts):
    corners = np.array([[100 * row + shift, 0, 100 * row + 50, 50] for row, shift in enumerate(shifts)], np.float32)
    return Detections(corners, np.full(len(shifts), 0.9, np.float32), np.zeros(len(shifts), np.int64))


def find(suspects, shifts, truth):
    """Search where ``shifts(sample number, hypothesis)`` moves the boxes, and ``truth`` is at work in the target."""

    def run(sample, hypothesis):
        return boxes(shifts(int(sample.name), hypothesis))

    baseline, target = ({sample.name: run(sample, on) for sample in SAMPLES} for on in (frozenset(), truth))
    trials = BoxTrials(run, DetectionComparator(Criteria()), SAMPLES, baseline, target, Progress(), suspects=suspects)
    trials.find()
    return trials


@given(st.lists(st.sets(st.integers(0, 5)), min_size=1, max_size=6), st.sets(st.integers(0, 5)))
def test_exactly_the_causes_that_act_are_found(acts_on, in_export):
    """Suspect n moves box n on some samples. Some act on none, and some are not in the export at all."""
    names = 'abcdef'[: len(acts_on)]
    truth = frozenset(names[index] for index in in_export if index < len(names))

    def shifts(sample, hypothesis):
        return [5 * (name in hypothesis and sample in where) for name, where in zip(names, acts_on)]

    answer = find(names, shifts, truth)
    assert answer.closes
    assert answer.needed == {name for name, where in zip(names, acts_on) if where and name in truth}


def test_causes_that_only_help_together_are_found():
    answer = find('abc', lambda _, on: [5 * ({'a', 'b'} <= on), 5 * (('a' in on) != ('b' in on))], frozenset('abc'))
    assert answer.needed == {'a', 'b'}


def test_two_that_only_cancel_each_other_are_dropped():
    answer = find('abc', lambda _, on: [5 * (('a' in on) != ('b' in on)), 5 * ('c' in on)], frozenset('abc'))
    assert answer.needed == {'c'}


def test_where_either_would_do_both_are_given():
    answer = find('abc', lambda _, on: [5 * bool({'a', 'b'} & on)], frozenset('abc'))
    assert (answer.needed, answer.alternatives) == ({'a'}, {'b': 'a'})


def test_a_gap_that_no_suspect_closes_stays_open():
    answer = find('ab', lambda _, on: [5 * ('a' in on), 5 * ('unknown' in on)], frozenset(['a', 'unknown']))
    assert (answer.needed, answer.closes) == ({'a'}, False)


def test_under_a_loose_tolerance_more_faults_are_tried_only_if_no_fewer_close_the_gap():
    faults = [Suspect(None, '', None, group) for group in 'abc']
    comparator, tried = DetectionComparator(Criteria(Tolerance(min_share=0.9))), set()

    def run(sample, hypothesis):
        tried.add(len(hypothesis))
        return boxes([5 * (fault in hypothesis) for fault in faults])

    for truth in (frozenset(faults[:1]), frozenset(faults[1:]), frozenset(faults)):
        baseline, target = ({sample.name: run(sample, on) for sample in SAMPLES} for on in (frozenset(), truth))
        trials = ListedTrials(run, comparator, SAMPLES, baseline, target, Progress(), is_exact=False)
        assert trials.find(*with_faults([frozenset()], faults)) == truth
        assert max(tried) == len(truth)
