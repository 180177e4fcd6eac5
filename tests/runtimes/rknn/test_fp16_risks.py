"""What a pass in fp16 says about a board."""

import numpy as np
import onnx
import pytest

from mmdeploy_parity.runtimes.rknn.fp16_risks import subnormal_guard_notes
from tests.tensor_cases import export, op


@pytest.mark.parametrize(
    ('function', 'named'),
    [
        (lambda x: x / (x.sum() + 1e-6), '(1e-06)'),
        (lambda x: x / (x * x + 1e-6).sqrt() + x.clamp(min=1e-9).log(), 'and 1 other node (1e-06, 1e-09)'),
        (lambda x: x / (x.sum() + 1e-3), None),
        (lambda x: (x * x + 1e-12).sqrt(), None),
    ],
)
def test_a_subnormal_guard_is_a_risk_only_before_a_divisor_or_a_logarithm(function, named, tmp_path):
    model = onnx.load(export(op(function), dict(x=np.ones((1, 4), np.float32)), tmp_path / 'model.onnx'))
    assert [named in note for note in subnormal_guard_notes(model)] == [True] * bool(named)
