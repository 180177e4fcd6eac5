"""What a user's code returns is read rightly or refused, and never dropped or misread in silence."""

import numpy as np
import pytest
from scipy.special import softmax

from mmdeploy_parity.compare.measures.base import AmbiguousError, View
from mmdeploy_parity.compare.measures.layout import channels_first
from mmdeploy_parity.errors import InputError
from tests.properties.own import check
from tests.properties.results import boxes, right_results
from tests.zoo import run

MASKS = np.random.default_rng(0).random((4, 8, 8))


def renamed(key):
    return lambda rows: {key if old == 'labels' else old: value for old, value in boxes(rows).items()}


@pytest.mark.parametrize(
    ('task', 'form', 'words'),
    [
        ('detection', renamed('class_ids'), "'class_ids' is not read"),
        ('detection', lambda rows: dict(boxes(rows), segm=MASKS > 0.5), "'segm' is not read"),
        ('detection', lambda rows: dict(boxes(rows), masks=MASKS), 'not binary'),
        ('detection', lambda rows: dict(boxes(rows), labels=rows[:, 4]), 'not whole'),
        ('detection', lambda rows: dict(boxes(rows), scores=100 * rows[:, 4]), 'from 0 to 1'),
        ('detection', lambda rows: dict(boxes(rows), scores=np.log(rows[:, 4] / 2)), 'from 0 to 1'),
        ('detection', lambda rows: dict(boxes(rows), boxes=rows[:, :4] / 640), 'within 0 and 1'),
        ('keypoints', lambda rows: dict(keypoints=rows[:, :2], keypoint_scores=rows[:, 2]), 'is not read'),
        ('classification', lambda scores: (scores.argmax(), softmax(scores).max()), 'both labels and scores'),
        ('segmentation', lambda scores: np.zeros((21, 24, 32)), 'first or last'),
        ('segmentation', lambda scores: scores.argmax(0)[None].repeat(2, 0), 'labels, colours or scores'),
        ('text', lambda steps: np.rint(255 * softmax(steps, axis=1)).astype(np.uint8), 'or scores'),
    ],
)
def test_a_result_that_would_be_misread_is_refused(task, form, words, tmp_path):
    right = right_results(task, 0, 2)
    with pytest.raises(InputError, match=words):
        check(tmp_path, task, right, right, form=form)


@pytest.mark.parametrize(
    ('task', 'form', 'words'),
    [
        ('classification', lambda scores: np.argsort(-scores)[:5].astype(np.uint8), 'labels or scores'),
        ('classification', lambda scores: np.argsort(-scores)[:5].astype(np.float32), 'labels or scores'),
        ('text', lambda steps: softmax(steps, axis=1).T, 'along the steps'),
    ],
)
def test_numbers_that_only_the_whole_set_shows_to_be_ambiguous_are_inconclusive(task, form, words, tmp_path):
    right = right_results(task, 0)
    stage = check(tmp_path, task, right, right, form=form)
    assert (stage.verdict, words in stage.reason) == ('inconclusive', True)


@pytest.mark.parametrize(
    ('shape', 'size', 'channels'),
    [
        ((19, 32, 64), (256, 512), 19),
        ((32, 64, 19), (256, 512), 19),
        ((150, 65, 49), (513, 385), 150),
        ((16, 32, 64), (32, 64), 16),
        ((19, 512, 1024), None, 19),
        ((150, 128, 128), None, 150),
        ((60, 80, 1), None, 1),
        ((19, 32, 64), None, None),
        ((16, 16, 16), (64, 64), None),
    ],
)
def test_the_axis_of_the_channels_is_known_or_asked_for(shape, size, channels):
    maps = np.zeros((1, *shape), bool)
    if channels:
        assert channels_first(maps, View(size, size)).shape[1] == channels
    else:
        with pytest.raises(AmbiguousError):
            channels_first(maps, View(size, size))


@pytest.mark.parametrize(
    ('task', 'rich', 'plain'),
    [
        ('detection', lambda rows: dict(boxes(rows), masks=MASKS > 0.5), boxes),
        ('keypoints', lambda rows: dict(keypoints=rows[:, :2], scores=rows[:, 2]), lambda rows: rows[:, :2]),
    ],
)
def test_masks_or_scores_on_one_side_only_fail(task, rich, plain, tmp_path):
    right = right_results(task, 0, 3)
    assert check(tmp_path, task, right, right, form=rich).verdict == 'pass'
    for form, other in ((rich, plain), (plain, rich)):
        stage = check(tmp_path, task, right, right, form=form, decode=lambda _, output, other=other: other(output))
        assert (stage.verdict, 'from both' in stage.reason) == ('fail', True)


def test_a_key_that_is_not_read_is_named(tmp_path):
    right = right_results('detection', 0, 3)
    stage = check(
        tmp_path, 'detection', right, right, form=lambda rows: dict(boxes(rows), landmarks=np.ones((4, 5, 2)))
    )
    assert (stage.verdict, 'landmarks' in stage.not_checked[-1]) == ('pass', True)


def test_a_dropped_scale_of_confident_logits_fails(tmp_path):
    right = 10 * right_results('classification', 0)
    assert 'another scale' in check(tmp_path, 'classification', right, 20 * right).reason


def test_a_loss_in_percent_is_not_hidden_by_a_softmax(tmp_path):
    right = softmax(right_results('classification', 0, 40), axis=1)
    flatter = 0.4 * right + 0.6 / right.shape[1]
    assert check(tmp_path, 'classification', 100 * right, 100 * flatter, 'int8').verdict == 'fail'


@pytest.mark.parametrize(
    ('task', 'limit'), [('classification', 'max_score_delta'), ('segmentation', 'min_mask_iou'), ('text', 'max_drift')]
)
def test_a_limit_that_does_not_apply_is_refused(task, limit, tmp_path, capfd):
    right = right_results(task, 0, 2)
    with pytest.raises(InputError, match=f'No {limit} applies'):
        check(tmp_path / 'run', task, right, right, **{limit: 0.5})
    check(tmp_path / 'run', task, right, right)
    assert run('judge', tmp_path / 'run', '--tolerance', f'{limit}=0.5') == 2
    assert f'No {limit} applies' in capfd.readouterr().err


def test_judge_says_why_it_cannot_pair_runs_that_have_no_images(tmp_path, capfd):
    right = right_results('detection', 0, 2)
    check(tmp_path / 'run', 'detection', right, right, form=boxes)
    assert run('judge', tmp_path / 'run', tmp_path / 'run') == 2
    assert 'which images it saw' in capfd.readouterr().err
