"""A repair is reported cause by cause, by the stage that had each."""

from types import SimpleNamespace

import pytest

from mmdeploy_parity.drivers.repair.loop import _outcome
from mmdeploy_parity.results.report import Report
from mmdeploy_parity.tasks import table  # noqa: F401 - it fills the catalogue
from tests.report.test_answer import SIMULATOR, cause, stage

CAUSES = ['keep_ratio_dropped', 'quant_sensitive_layer']


@pytest.mark.parametrize(
    ('export', 'build', 'applied'),
    [
        (stage('pass'), stage('pass', **SIMULATOR), CAUSES),
        (stage('pass'), stage('inconclusive', **SIMULATOR), CAUSES),
        (stage('pass'), stage('inconclusive', leans_to_fail=True, **SIMULATOR), CAUSES[:1]),
        (stage('pass'), stage('fail', unexplained=True, **SIMULATOR), CAUSES[:1]),
        (stage('pass'), stage('inconclusive', error='It crashed.', **SIMULATOR), CAUSES[:1]),
        (stage('fail', unexplained=True), stage('fail', unexplained=True, **SIMULATOR), []),
    ],
)
def test_a_later_stage_does_not_unconfirm_an_earlier_cause(export, build, applied):
    stretched, sensitive = map(cause, CAUSES)
    first = Report(stages=[stage('fail', stretched), stage('fail', stretched, sensitive, **SIMULATOR)])
    conversion = SimpleNamespace(causes=CAUSES, reasons={}, describe=lambda _: None)
    result = _outcome(conversion, first, Report(stages=[export, build]))
    assert (result.applied, list(result.effects)) == (applied, applied)
    assert result.remaining == [one for one in CAUSES if one not in applied]
