"""Through `check_task` and `judge`: right results pass in every form, and no corruption of them does."""

import numpy as np
import pytest

from mmdeploy_parity.tasks.decoders import IGNORES_OUTPUTS
from tests.properties.own import check
from tests.properties.results import FORMS, corruptions, right_results
from tests.zoo import run

PRECISIONS = ('fp32', 'fp16', 'int8')
# As a share of each value.
ROUNDING = dict(fp32=1e-8, fp16=3e-4, int8=1e-3)
SEEDED_FORMS = [pytest.param(seed, *key, id='-'.join(key)) for seed, key in enumerate(FORMS)]


@pytest.mark.parametrize(('seed', 'task', 'form'), SEEDED_FORMS)
def test_right_results_pass_and_corrupted_ones_do_not(seed, task, form, tmp_path):
    precision = PRECISIONS[seed % 3]
    # Labels alone say little, so int8 needs 36 of them to rule out a loss of a tenth.
    right = right_results(task, seed, 12 if precision == 'fp32' else 40)
    rounded = right * np.random.default_rng(seed).normal(1, ROUNDING[precision], right.shape)
    stage = check(tmp_path, task, right, rounded, precision, form=FORMS[task, form])
    assert stage.verdict == 'pass', stage.reason
    for name, corrupt in corruptions(task).items():
        # What fails under int8's limits fails under the tighter ones.
        stage = check(tmp_path, task, right[:12], corrupt(rounded[:12]), 'int8', form=FORMS[task, form])
        assert stage.verdict == 'fail' or stage.leans_to_fail, f'{name}: {stage.reason}'


@pytest.mark.parametrize(('task', 'form'), dict(FORMS.keys()).items())
def test_results_that_ignore_the_input_pass_under_no_tolerance(task, form, tmp_path):
    constant = right_results(task, 0)[[0] * 12]
    stage = check(tmp_path / 'run', task, constant, constant, 'fp16', form=FORMS[task, form])
    assert (stage.verdict, 'would pass too' in stage.reason) == ('inconclusive', True)
    assert run('judge', tmp_path / 'run', '--tolerance', 'max_loss=0.5') == 3


@pytest.mark.parametrize(('task', 'form'), dict(FORMS.keys()).items())
@pytest.mark.parametrize('count', [1, 12])
def test_a_decoder_that_ignores_the_outputs_does_not_pass(task, form, count, tmp_path):
    right, shape = right_results(task, 0, count), FORMS[task, form]
    stage = check(tmp_path, task, right, right, form=shape, decode=lambda reference, _: shape(reference))
    assert (stage.verdict, [limit.reason for limit in stage.limits]) == ('inconclusive', [IGNORES_OUTPUTS])
