"""A flag is offered only where it leads to a model that works, and a next step is always given."""

import pytest

from mmdeploy_parity.check.causes import with_remedies
from mmdeploy_parity.explain.causes.catalogue import all_causes, find_cause
from mmdeploy_parity.explain.explanation import Explanation
from mmdeploy_parity.report.advice import after_repair, next_step
from mmdeploy_parity.results.detections import DetectionSummary
from mmdeploy_parity.results.report import RepairResult, StageResult
from mmdeploy_parity.tasks import table  # noqa: F401 - it fills the catalogue
from tests.advice import NOTHING_CAN, offered_flags


def failed(*causes, lost=2, **fields):
    """Return a stage that loses ``lost`` of 100 objects."""
    named = dict(type='DetectionParity', after='torch2onnx', runtime='onnxruntime', precision='fp32', verdict='fail')
    shipped = DetectionSummary(samples=9, reference_count=100, missing=lost)
    return StageResult(**{**named, **fields}, causes=list(causes), as_shipped=shipped)


def proven(cause_id, *, can_fix=True, **fields):
    finding = find_cause(cause_id).finding('proven', 'here').model_copy(update=fields)
    return with_remedies(Explanation([finding]), lambda _: None if can_fix else 'It cannot be done.').findings[0]


def test_each_cause_is_offered_only_the_flags_that_work_on_it():
    for cause in all_causes():
        assert next_step(failed(proven(cause.id))) == 'Add --fix to repair the conversion.'
        unrepaired = next_step(failed(proven(cause.id, can_fix=False)))
        assert offered_flags(unrepaired) == ['--accept', cause.id]
        assert '--fix' not in unrepaired and 'harms 2.0% of the results' in unrepaired
        hopeless = next_step(failed(proven(cause.id, can_fix=False, can_accept=False)))
        assert hopeless.startswith(NOTHING_CAN)
        assert '--' not in hopeless.replace('--app', '')


@pytest.mark.parametrize(('lost', 'is_offered'), [(0, True), (9, True), (10, False), (100, False)])
def test_accepting_is_offered_only_under_a_tenth(lost, is_offered):
    before = next_step(failed(proven('pad_enlarged', can_fix=False), lost=lost))
    after = after_repair(RepairResult(verdict='fail', remaining=['pad_enlarged'], loss=lost / 100))
    for advice in (before, after):
        assert offered_flags(advice) == ['--accept', 'pad_enlarged'] * is_offered
        assert advice.startswith(NOTHING_CAN) != is_offered
        assert f'harms {lost}' in advice


def test_what_can_be_repaired_is_repaired_before_anything_is_accepted():
    advice = next_step(failed(proven('boxes_not_clipped'), proven('mask_resized_nearest', can_fix=False)))
    assert offered_flags(advice) == ['--fix']
    assert '--accept' not in advice and 'no repair for mask_resized_nearest' in advice


@pytest.mark.parametrize(
    ('stage', 'flags'),
    [
        (failed(unexplained=True), []),
        (failed(proven('clip_to_padded'), unexplained=True), ['--fix']),
        (failed(unexplained=True, runtime='rknn-simulator', precision='int8'), ['--fix']),
    ],
)
def test_an_unexplained_gap_is_never_offered_a_wider_tolerance(stage, flags):
    advice = next_step(stage)
    assert offered_flags(advice) == flags
    assert 'unexplained' in advice and 'tolerance' not in advice
    assert not offered_flags(next_step(stage, may_fix=False))


def test_a_fault_of_the_program_sends_the_user_to_the_program():
    advice = next_step(failed(proven('input_channel_order', in_program=True), lost=60))
    assert advice.startswith('The model is right, and your program must change.')
    assert '--' not in advice


def test_what_remains_after_a_repair_is_not_offered_unless_accepting_it_passes():
    repair = RepairResult(verdict='fail', remaining=['pad_enlarged'], loss=0.01)
    for change in (dict(unacceptable=['pad_enlarged']), dict(stages=[failed(unexplained=True)]), dict(loss=None)):
        assert after_repair(repair.model_copy(update=change)).startswith(NOTHING_CAN)
