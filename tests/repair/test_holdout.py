from hypothesis import given
from hypothesis import strategies as st

from mmdeploy_parity.repair.holdout import hold_out


@given(st.integers(2, 40), st.data())
def test_a_third_is_held_out_and_the_fault_stays_with_the_rest(count, data):
    faulty = data.draw(st.integers(0, count - 1))
    fitted, judging = hold_out(range(count), lambda sample: sample == faulty)
    assert sorted(fitted + judging) == list(range(count))
    assert len(judging) == max(1, count // 3)
    assert faulty in fitted


def test_a_single_sample_leaves_none_to_judge_on():
    assert hold_out(['only']) == (['only'], [])
