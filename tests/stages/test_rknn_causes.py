"""The causes of any model, on a detector and judged on its detections."""

import pytest

from mmdeploy_parity.stages.detection import DetectionParity
from mmdeploy_parity.stages.rknn_causes import explain_rknn_stage
from tests.zoo import Case

pytestmark = pytest.mark.slow


def test_stock_int8_is_calibrated_on_the_wrong_colours(tmp_path, monkeypatch):
    found, stock_run = [], DetectionParity.run

    def run(stage, job, model):
        result = stock_run(stage, job, model)
        if model.simulator:
            case = stage._case(job, model, tmp_path)
            samples = [sample for sample in job.samples if sample.name not in result.left_out]
            found.append(explain_rknn_stage(job, model, case.detector, case.criteria, samples))
        return result

    monkeypatch.setattr(DetectionParity, 'run', run)
    Case.of('rtmdet', 'rknn_int8_rtmdet').deploy(tmp_path / 'out', '--accept', 'keep_ratio_dropped', '--no-explain')
    (explanation,) = found
    proven = {finding.id for finding in explanation.findings if finding.status == 'proven'}
    assert proven - {'calibration_too_small'} == {'calibration_channel_order'}, explanation.notes
    assert not explanation.unexplained
    assert any(layer.module.startswith('backbone.stage') for layer in explanation.layers)
    assert explanation.corrections['calibration_channel_order'].build.calibration[0][0].is_file()
