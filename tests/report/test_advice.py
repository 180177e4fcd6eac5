"""A flag is offered only where it works, for every cause of the catalogue, and a next step is always given."""

import pytest

from mmdeploy_parity.check.causes import with_remedies
from mmdeploy_parity.explain.causes import registered  # noqa: F401 - it fills the catalogue
from mmdeploy_parity.explain.causes.catalogue import all_causes, find_cause
from mmdeploy_parity.explain.explanation import Explanation
from mmdeploy_parity.report.advice import after_repair, next_step
from mmdeploy_parity.results.report import RepairResult, StageResult
from tests.advice import NOTHING_CAN, offered_flags


def failed(*causes, **fields):
    named = dict(type='DetectionParity', after='torch2onnx', runtime='onnxruntime', precision='fp32', verdict='fail')
    return StageResult(**named, causes=list(causes), **fields)


def proven(cause_id, *, can_fix=True, can_accept=True):
    finding = find_cause(cause_id).finding('proven', 'here').model_copy(update=dict(can_accept=can_accept))
    return with_remedies(Explanation([finding]), lambda _: None if can_fix else 'It cannot be done.').findings[0]


def test_each_cause_is_offered_only_the_flags_that_work_on_it():
    for cause in all_causes():
        assert offered_flags(next_step(failed(proven(cause.id)))) == ['--fix']
        assert '--accept' not in next_step(failed(proven(cause.id, can_accept=False)))
        unrepaired = next_step(failed(proven(cause.id, can_fix=False)))
        assert offered_flags(unrepaired) == ['--accept', cause.id]
        assert '--fix' not in unrepaired
        hopeless = next_step(failed(proven(cause.id, can_fix=False, can_accept=False)))
        assert hopeless.startswith(NOTHING_CAN)
        assert '--' not in hopeless.replace('--app', '')


def test_what_cannot_be_repaired_is_accepted_in_the_same_run():
    stage = failed(proven('boxes_not_clipped'), proven('mask_resized_nearest', can_fix=False))
    assert offered_flags(next_step(stage)) == ['--fix', '--accept', 'mask_resized_nearest']


@pytest.mark.parametrize('causes', [[], [proven('clip_to_padded')]])
def test_an_unexplained_gap_gets_a_next_step_and_no_flag(causes):
    advice = next_step(failed(*causes, unexplained=True))
    assert 'tolerance' in advice
    assert '--' not in advice


def test_what_remains_after_a_repair_is_offered_only_if_accepting_it_passes():
    repair = RepairResult(verdict='fail', remaining=['pad_enlarged'])
    assert offered_flags(after_repair(repair)) == ['--accept', 'pad_enlarged']
    assert after_repair(repair.model_copy(update=dict(unacceptable=['pad_enlarged']))).startswith(NOTHING_CAN)
    assert '--' not in after_repair(repair.model_copy(update=dict(stages=[failed(unexplained=True)])))
