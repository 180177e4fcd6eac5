"""The negative controls stop a pass that proves nothing, and no other."""

import numpy as np
import pytest
import torch
from scipy.special import softmax

from mmdeploy_parity.api import Runtime, check_module, check_task
from mmdeploy_parity.check.control import IGNORES_INPUT
from tests.properties.own import Given, check, unlike_inputs
from tests.properties.results import FORMS, right_results

FIRST_FORMS = {task: form for (task, _), form in reversed(FORMS.items())}


def one_class(lead, count=6):
    """Return the probabilities of images that all show class 3."""
    return softmax(np.random.default_rng(0).normal(0, 0.5, (count, 10)) + lead * np.eye(10)[3], axis=1)


@pytest.mark.parametrize('task', ['detection', 'classification', 'segmentation', 'keypoints', 'text'])
def test_one_sample_and_near_duplicates_pass(task, tmp_path):
    right, form = right_results(task, 0, 1), FIRST_FORMS[task]
    assert check(tmp_path, task, right, right, form=form).verdict == 'pass'
    frames = unlike_inputs(1) + unlike_inputs(5) / 100
    assert check(tmp_path, task, right[[0] * 5], right[[0] * 5], form=form, inputs=frames).verdict == 'pass'


@pytest.mark.parametrize(('precision', 'lead'), [('fp32', 25), ('fp16', 14), ('int8', 5)])
def test_images_of_one_class_pass_where_the_scores_tell_them_apart(precision, lead, tmp_path):
    right = one_class(lead)
    rounded = dict(fp32=right.astype(np.float32), fp16=right.astype(np.float16), int8=np.rint(right * 255) / 255)
    stage = check(tmp_path, 'classification', right, rounded[precision], precision)
    assert (stage.verdict, stage.summary.control.holds) == ('pass', True)


def test_a_constant_does_not_pass_for_images_of_one_class(tmp_path):
    right = one_class(5, 60)
    stage = check(tmp_path, 'classification', right, [right.mean(axis=0)] * 60, 'int8')
    assert (stage.verdict, stage.summary.changed) == ('inconclusive', 0)
    assert stage.summary.control.following == pytest.approx(0, abs=1e-6)


def test_a_steady_error_is_not_taken_for_ignoring_the_input(tmp_path):
    right = one_class(7, 60)
    assert check(tmp_path, 'classification', right, 0.9 * right, 'int8').verdict == 'pass'


def test_a_frozen_model_does_not_pass_on_the_sample_that_it_was_traced_with(tmp_path):
    scores = one_class(5)[0]
    frozen = type('Frozen', (Runtime,), dict(run=lambda *_: [scores]))()
    task = Given('classification', lambda result: result, lambda _, output: output)
    (stage,) = check_task(task, frozen, [(unlike_inputs(1), scores)], report_dir=tmp_path).stages
    assert (stage.verdict, stage.reason) == ('inconclusive', IGNORES_INPUT)


def test_an_input_of_zeros_is_altered_too(tmp_path):
    right = right_results('classification', 0, 1)
    assert check(tmp_path, 'classification', right, right, inputs=np.zeros((1, 1), int)).verdict == 'pass'


class HalfFrozen(torch.nn.Module):
    """The tracer cannot see through NumPy, so it stores the second output."""

    def forward(self, x):
        return 2 * x, torch.from_numpy(x.detach().numpy() + 1)


def test_one_frozen_output_does_not_pass_on_the_exports_sample(tmp_path):
    (stage,) = check_module(HalfFrozen(), [torch.arange(8.0)[None]], report_dir=tmp_path).stages
    assert (stage.verdict, 'stays the same on another input' in stage.reason) == ('inconclusive', True)
