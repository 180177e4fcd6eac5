"""Each task's own measure, on made-up outputs whose harm is known."""

import numpy as np
import pytest
from scipy.special import softmax

from mmdeploy_parity.compare.comparator import Criteria
from mmdeploy_parity.compare.kinds import TASK_COMPARATORS
from mmdeploy_parity.compare.measures.base import View
from mmdeploy_parity.errors import InputError, MalformedOutputError
from mmdeploy_parity.report.wording import describe_gap
from mmdeploy_parity.results.detections import SampleResult
from mmdeploy_parity.settings import Tolerance
from mmdeploy_parity.tasks.meaning import Meaning

VIEW = View((480, 640), (64, 48))


def judge(task, reference, converted, precision='int8', decode=None):
    """Each side has an output, or a list of outputs, for each sample."""
    meaning = Meaning(task, decode)
    comparator = TASK_COMPARATORS[task](Criteria(Tolerance.for_precision(precision, task=task)))
    ours, theirs = (
        {str(n): meaning.read(row if isinstance(row, list) else [row], VIEW) for n, row in enumerate(side)}
        for side in (reference, converted)
    )
    judgement = comparator.judge(list(ours), ours, theirs)
    worst = judgement.ranked[-1]
    blank = SampleResult(name=worst, width=0, height=0, thumbnail='', boxes=[])
    assert comparator.draw(blank, ours[worst], theirs[worst]).caption
    assert describe_gap(judgement.summary)
    assert 'NaN' not in judgement.summary.model_dump_json()
    return judgement


def logits(samples=100, classes=10, lead=6.0):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(samples, 1, classes))
    scores[np.arange(samples), 0, np.arange(samples) % classes] += lead
    return scores


def heatmaps(points):
    y, x = np.mgrid[:64, :48]
    return np.exp(-((x - points[..., 0, None, None]) ** 2 + (y - points[..., 1, None, None]) ** 2) / 8)


def steps(text, symbols=30, blank=0):
    """Each letter lasts two steps, and a blank follows it."""
    ids = [symbol for letter in text for symbol in (ord(letter) - 96, ord(letter) - 96, blank)]
    return softmax(10 * np.eye(symbols)[ids + [blank] * (30 - len(ids))], axis=1)[None]


def masks(samples=20):
    maps = np.full((samples, 1, 3, 64, 48), -5.0)
    maps[:, :, 0] = 0
    for number in range(samples):
        maps[number, 0, 1, number : number + 20, :20] = maps[number, 0, 2, 50:60, number : number + 10] = 5
    return maps


POINTS = np.random.default_rng(0).uniform(4, 44, (40, 1, 17, 2))
VECTORS = np.random.default_rng(0).normal(size=(30, 1, 64)).repeat(2, axis=0) + logits(60, 64, 0) / 3
HEALTHY = dict(
    classification=logits(),
    segmentation=masks(),
    keypoints=heatmaps(POINTS),
    text=np.stack([steps(word) for word in ['hello', 'parity', 'text'] * 20]),
    embedding=VECTORS,
)
EVERY_TASK = pytest.mark.parametrize('task', HEALTHY)


@EVERY_TASK
@pytest.mark.parametrize(('precision', 'noise'), [('fp32', 1e-7), ('fp16', 1e-3), ('int8', 1e-2)])
def test_rounding_passes(task, precision, noise):
    reference = HEALTHY[task]
    converted = reference + np.random.default_rng(1).normal(0, noise * reference.std(), reference.shape)
    assert judge(task, reference, converted, precision).verdict == 'pass'


@EVERY_TASK
@pytest.mark.parametrize('precision', ['fp32', 'fp16', 'int8'])
def test_a_model_that_ignores_its_input_fails(task, precision):
    reference = HEALTHY[task]
    assert judge(task, reference, [reference[0]] * len(reference), precision).verdict == 'fail'


@EVERY_TASK
def test_nan_and_another_shape_fail(task):
    reference = HEALTHY[task]
    converted = reference.copy()
    converted[3].flat[5] = np.nan
    assert 'NaN' in judge(task, reference, converted).reason
    assert 'shape' in judge(task, reference, np.concatenate([reference, reference], axis=1)).reason


@EVERY_TASK
def test_few_samples_pass_only_where_the_raw_outputs_vouch_for_them(task):
    reference = HEALTHY[task][:6]
    noise = np.random.default_rng(1).normal(0, reference.std(), reference.shape)
    assert judge(task, reference, reference + 1e-3 * noise, 'fp16').verdict == 'pass'
    unsure = judge(task, reference, reference + 0.05 * noise)
    assert (unsure.verdict, 'would settle it' in unsure.reason) == ('inconclusive', True)


def test_logits_behind_a_large_offset_are_judged_by_their_order():
    assert 'differs on 100 of 100' in judge('classification', logits() - 500, np.roll(logits(), 1, 2) - 500).reason


@pytest.mark.parametrize(('margin', 'tied'), [(0.005, 1), (0.5, 0)])
def test_a_changed_class_is_a_tie_only_within_rounding(margin, tied):
    reference = logits()
    reference[0, 0, 1] = reference[0, 0, 0] - margin
    converted = reference.copy()
    converted[0, 0, :2] = reference[0, 0, 1::-1]
    summary = judge('classification', reference, converted, 'fp16').summary
    assert (summary.tied, summary.changed) == (tied, 1 - tied)


def test_a_flat_softmax_does_not_make_every_change_a_tie():
    reference = softmax(logits(classes=1000, lead=0) / 3, axis=2)
    assert judge('classification', reference, reference[..., ::-1]).verdict == 'fail'


def test_a_missing_softmax_fails_though_the_class_is_the_same():
    assert judge('classification', softmax(logits(), axis=2), logits(), 'fp32').verdict == 'fail'


@pytest.mark.parametrize(
    'form', [lambda s: s.argmax(2), lambda s: s.argmax(2).astype(np.float32), lambda s: s[..., :1] - s[..., 1:]]
)
def test_labels_and_single_scores_are_classes_too(form):
    reference = logits(classes=2)
    assert judge('classification', form(reference), form(reference)).verdict == 'pass'
    assert judge('classification', form(reference), form(-reference)).verdict == 'fail'


@pytest.mark.parametrize('form', [lambda m: m, lambda m: m.argmax(2), lambda m: m.transpose(0, 1, 3, 4, 2)])
def test_a_lost_class_of_a_mask_is_named(form):
    converted = masks()
    converted[:, :, 2] = -5
    judgement = judge('segmentation', form(masks()), form(converted))
    assert (judgement.verdict, judgement.summary.loss.value) == ('fail', 0.5)
    assert 'Class 2 is lost' in judgement.reason


def test_masks_with_only_background_prove_nothing():
    assert judge('segmentation', masks()[:, :, :1] - 3, masks()[:, :, :1] - 3).verdict == 'inconclusive'


def simcc(points):
    return [[maps.max(axis=2), maps.max(axis=3)] for maps in heatmaps(points)]


@pytest.mark.parametrize('form', [heatmaps, simcc, lambda p: p, lambda p: p.reshape(40, 1, 34) / 64])
def test_keypoints_in_any_form_have_the_same_error(form):
    judgement = judge('keypoints', form(POINTS), form(POINTS + np.array([3, 0])))
    diagonals = np.linalg.norm(np.ptp(POINTS, axis=2), axis=2)
    assert judgement.verdict == 'fail'
    assert judgement.summary.drift.value == pytest.approx((3 / diagonals).mean(), rel=0.02)


def test_keypoints_that_the_reference_does_not_see_may_land_anywhere():
    reference, converted = heatmaps(POINTS), heatmaps(POINTS)
    reference[:, :, :6] *= 0.05
    converted[:, :, :6] = reference[:, :, :6, ::-1]
    assert judge('keypoints', reference, converted).verdict == 'pass'


def test_landmarks_that_stay_at_the_mean_shape_fail():
    reference = POINTS[0] + np.random.default_rng(1).normal(0, 0.5, POINTS.shape)
    assert 'barely follow' in judge('keypoints', reference, [POINTS[0]] * 40).reason


@pytest.mark.parametrize('blank', [0, 29])
def test_texts_are_compared_after_ctc(blank):
    reference = [steps('hello', blank=blank)] * 40
    assert judge('text', reference, [np.roll(one, 4, axis=1) for one in reference]).verdict == 'pass'
    judgement = judge('text', reference, [steps('helo', blank=blank)] * 40)
    assert (judgement.verdict, judgement.summary.figures['character error rate']) == ('fail', 0.2)


def test_a_decoder_may_return_strings():
    def read(outputs, image_shape):
        assert image_shape == VIEW.image
        return ''.join(chr(96 + symbol) for symbol in outputs[0][0, ::3].argmax(1) if symbol)

    assert judge('text', HEALTHY['text'], HEALTHY['text'], decode=read).verdict == 'pass'
    assert judge('text', HEALTHY['text'], [steps('')] * 60, decode=read).verdict == 'fail'


def test_embeddings_are_judged_by_direction():
    assert judge('embedding', VECTORS, 3 * VECTORS).verdict == 'pass'
    assert 'cosine' in judge('embedding', VECTORS, VECTORS[..., ::-1]).reason


@pytest.mark.parametrize(
    ('task', 'decode', 'words'),
    [
        ('clasification', None, 'classification'),
        ('detection', None, 'needs a decoder'),
        (None, 'decode.py:boxes', 'needs a task'),
        ('text', 'decode.py', 'FILE.py:FUNCTION'),
        ('text', 'absent.py:read', 'absent.py'),
        ('text', 'decode.py:boxs', 'boxes'),
        ('text', 'broken.py:read', 'SyntaxError'),
    ],
)
def test_a_wrong_task_or_decoder_is_bad_input(task, decode, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'decode.py').write_text('# 解码\r\ndef boxes(outputs, shape): ...\r\n', encoding='utf-16')
    (tmp_path / 'broken.py').write_text('def read(')
    with pytest.raises(InputError, match=words):
        Meaning(task, decode)


@pytest.mark.parametrize(
    ('returned', 'words'),
    [
        (None, 'no dict'),
        (dict(bboxes=[], scores=[]), 'bboxes'),
        (dict(boxes=np.ones((2, 5)), scores=[1, 1]), 'shape'),
        (dict(boxes=[[0.1, 0.1, 0.5, 0.5]], scores=[1]), 'within 0 and 1'),
        (dict(boxes=[[300, 200, 40, 40]] * 2, scores=[1, 1]), 'end before they begin'),
    ],
)
def test_detections_in_another_form_are_refused(returned, words):
    with pytest.raises(MalformedOutputError, match=words):
        Meaning('detection', lambda *_: returned).read([np.zeros(1)], VIEW, is_reference=True)
