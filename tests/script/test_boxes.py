"""What a detector's script feeds and draws, with the mistakes that people make and the choices that are theirs."""
# ruff: noqa: E501

import re
from pathlib import Path

import cv2
import pytest

from tests.script.scripts import DETECTOR, LOOP, edited, line_of, run_source
from tests.zoo import FEW_IMAGES, IMAGES, run, thorough_among

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures('yolo')]

BACK = '(np.c_[corners, corners + sizes][kept] - [left, top] * 2) / ratio'
NMS = 'cv2.dnn.NMSBoxesBatched(np.c_[corners, sizes], scores, labels, 0.25, 0.45)'
OUTLINE = 'cv2.rectangle(image, (x1, y1), (x2, y2), (0, 255, 0), 2)'
BGR = {'canvas[..., ::-1]': 'canvas'}
STRETCH = {
    'round(width * ratio), round(height * ratio)': '192, 192',
    '/ ratio\n': '* np.tile([width, height], 2) / 192\n',
}
WITH_PILLOW = """\
from PIL import Image, ImageDraw
for path in sys.argv[1:]:
    picture = Image.open(path).convert('RGB')
    pen = ImageDraw.Draw(picture)
    for x1, y1, x2, y2 in detect(np.asarray(picture)[..., ::-1].copy()):
        for inset in range(3):
            pen.rectangle([x1 + inset, y1 + inset, x2 - inset, y2 - inset], outline='red')
        pen.rectangle([(x1, y1 - 12), (x1 + 30, y1)], fill='red', outline='red')
    picture.show()
"""
WITH_THREADS = """\
from concurrent.futures import ThreadPoolExecutor
images = [cv2.imread(path) for path in sys.argv[1:]]
for image, boxes in zip(images, list(ThreadPoolExecutor(3).map(detect, images))):
    draw(image, boxes)
"""
DECODER = """\
import cv2
import numpy as np

def boxes(outputs, shape):
    table, ratio = outputs[0][0].T, 192 / max(shape)
    scores, labels, corners = table[:, 4:].max(axis=1), table[:, 4:].argmax(axis=1), table[:, :2] - table[:, 2:4] / 2
    kept = np.array(cv2.dnn.NMSBoxesBatched(np.c_[corners, table[:, 2:4]], scores, labels, 0.8, 0.45), int)
    offset = (192 - np.rint(np.array(shape[::-1]) * ratio)) // 2
    found = (np.c_[corners, corners + table[:, 2:4]][kept] - np.tile(offset, 2)) / ratio
    return dict(boxes=found, scores=scores[kept], labels=labels[kept])
"""
RIGHT = {
    'as it is': {},
    'its own threshold and NMS': {NMS: 'cv2.dnn.NMSBoxes(np.c_[corners, sizes], scores, 0.8, 0.2)'},
    'Pillow': {LOOP: WITH_PILLOW},
    'threads': {LOOP: WITH_THREADS},
    'black bars at the bottom': {'114': '0', '(192 - columns) // 2, (192 - rows) // 2': '0, 0'},
    'another filter and rounding': {'round(': 'int(', '(columns, rows))': '(columns, rows), interpolation=cv2.INTER_AREA)'},
    'drawn on the input': {BACK: 'np.c_[corners, corners + sizes][kept]', 'return boxes': 'return canvas, boxes', 'draw(image, detect(image))': 'draw(*detect(image))'},
    'drawn at half the size': {'draw(image, detect(image))': 'draw(cv2.resize(image, None, fx=0.5, fy=0.5), (np.reshape(detect(image), (-1, 4)) // 2).tolist())'},
    'a rectangle by its size': {OUTLINE: 'cv2.rectangle(image, (x1, y1, x2 - x1, y2 - y1), color=(0, 255, 0))'},
    'tinted boxes': {OUTLINE: f'{OUTLINE}; cv2.rectangle(image.copy(), (x1, y1), (x2, y2), (0, 255, 0), -1)'},
    'framed labels': {OUTLINE: f'{OUTLINE}; cv2.rectangle(image, (x1, y1 - 12), (x1 + 30, y1), (0, 0, 0), 1)'},
    'labels in a frame, and a region': {'(0, 255, 0), -1)': '(0, 255, 0), 1); cv2.rectangle(image, (5, 5), (90, 60), 0)'},
    'a warm-up': {'def detect': "session.run(None, {'images': np.zeros((1, 3, 192, 192), np.float32)})\ndef detect"},
    'one class only': {'    corners, sizes =': '    scores = scores * (labels == 1)\n    corners, sizes ='},
}  # fmt: skip
WRONG = {
    'BGR': (BGR, {'input_channel_order'}),
    'not divided': ({' / 255': ''}, {'input_not_normalized'}),
    'divided twice': ({' / 255': ' / 255 / 255'}, {'input_normalized_twice'}),
    'another mean and std': ({' / 255': ' / 127.5 - 1'}, {'input_mean_std'}),
    'reshaped': ({'.transpose(2, 0, 1)': '.reshape(3, 192, 192)'}, {'input_layout'}),
    'stretched': (STRETCH, {'app_resize'}),
    'stretched BGR': ({**STRETCH, **BGR}, {'app_resize', 'input_channel_order'}),
    'padding forgotten': ({' - [left, top] * 2': ''}, {'app_rescale'}),
    'not scaled back': ({') / ratio\n': ')\n'}, {'app_rescale'}),
    'centre for corner': ({' - table[:, 2:4] / 2': ''}, {'app_box_format'}),
    'no NMS': ({'0.25, 0.45': '0.25, 1.0'}, {'app_nms'}),
    'NMS on corners': ({'Batched(np.c_[corners, sizes], scores, labels, 0.25, 0.45': '(np.c_[corners, corners + sizes], scores, 0.25, 0.3'}, {'app_nms'}),
}  # fmt: skip


@pytest.mark.parametrize('name', thorough_among(RIGHT, *list(RIGHT)[5:]))
def test_a_right_script_passes_on_the_boxes_that_it_draws(name):
    outcome = run_source(edited(DETECTOR, RIGHT[name]))
    assert (outcome.exit_code, outcome.stage['runtime']) == (0, 'application'), outcome.stage['reason']
    assert outcome.stage['summary']['matched'] >= 5
    assert outcome.stage['not_checked'][0].startswith('The labels and scores')


@pytest.mark.parametrize(
    'name', thorough_among(WRONG, 'BGR', 'divided twice', 'stretched', 'not scaled back', 'reshaped')
)
def test_a_mistake_is_proven_at_the_users_line(name):
    changes, causes = WRONG[name]
    source = edited(DETECTOR, changes)
    outcome = run_source(source, arguments=sorted(IMAGES.iterdir())[: 24 if 'NMS' in name else 6])
    assert (outcome.exit_code, outcome.causes(), outcome.stage['unexplained']) == (1, causes, False)
    for cause in outcome.stage['causes']:
        in_feed = cause['id'].startswith('input') or cause['id'] == 'app_resize'
        assert cause['where'] == f'script.py:{line_of(source, "session.run" if in_feed else OUTLINE)}'
        assert cause['in_program']


def test_boxes_that_are_five_pixels_off_fail_with_no_cause_invented():
    outcome = run_source(edited(DETECTOR, {BACK: f'{BACK} + [5, 0, 5, 0]'}))
    assert (outcome.exit_code, outcome.causes(), outcome.stage['unexplained']) == (1, set(), True)
    assert re.search(r'off by about \+[45], [-+][01], \+[45], [-+][01] px', ' '.join(outcome.stage['notes']))


def test_a_script_that_loses_a_box_fails():
    outcome = run_source(edited(DETECTOR, {'.tolist()': '.tolist()[1:]'}))
    assert (outcome.exit_code, outcome.causes()) == (1, set())
    assert outcome.stage['summary']['missing'] >= 4


def test_what_is_stated_is_no_longer_the_scripts_choice_and_can_be_accepted():
    source = edited(DETECTOR, {'114': '0'})
    assert run_source(source, '--model-input', 'pad_value=114').causes() == {'app_padding'}
    accepted = run_source(source, '--model-input', 'pad_value=114', '--accept', 'app_padding')
    assert (accepted.exit_code, accepted.causes('accepted')) == (0, {'app_padding'})


def test_accepting_does_not_pass_a_script_that_finds_nothing():
    assert run_source(edited(DETECTOR, WRONG['divided twice'][0]), '--accept', 'input_normalized_twice').exit_code == 1


def test_a_script_that_draws_nothing_is_told_how_to_have_its_results_checked():
    outcome = run_source(edited(DETECTOR, {OUTLINE: 'pass', BACK: f'{BACK} + 50'}))
    assert outcome.exit_code == 0
    assert outcome.stage['reason'].endswith('Only its input was checked.')
    assert all(words in outcome.stage['not_checked'][0] for words in ('post-processing', '--app', '--results'))


VIDEO = """\
capture = cv2.VideoCapture(SOURCE)
while capture.isOpened():
    found, frame = capture.read()
    if not found:
        ON_END
    draw(frame, detect(frame))
    cv2.imshow('frame', frame)
    if cv2.waitKey(1) == ord('q'):
        break
"""


def test_the_frames_of_a_video_are_judged_up_to_the_limit():
    writer = cv2.VideoWriter('clip.avi', cv2.VideoWriter_fourcc(*'MJPG'), 5, (256, 200))
    for image in FEW_IMAGES:
        writer.write(cv2.resize(cv2.imread(str(image)), (256, 200)))
    writer.release()
    loop = edited(VIDEO, {'SOURCE': "'clip.avi'", 'ON_END': 'break'})
    outcome = run_source(edited(DETECTOR, {LOOP: loop, **BGR}), '--max-samples', 4)
    assert (outcome.causes(), outcome.stage['summary']['samples']) == ({'input_channel_order'}, 4)
    assert outcome.stage['worst_samples'][0]['name'].startswith('clip.avi, frame')


def test_a_camera_plays_the_inputs_and_its_endless_loop_is_stopped(capfd):
    source = edited(DETECTOR, {LOOP: edited(VIDEO, {'SOURCE': '0', 'ON_END': 'continue'})})
    assert run_source(source).exit_code == 2
    assert f'script.py:{line_of(source, "VideoCapture")} opens a camera' in capfd.readouterr().err
    outcome = run_source(source, '--inputs', *FEW_IMAGES)
    assert outcome.exit_code == 0
    assert any('would not end by itself' in notice for notice in outcome.report['notices'])


def test_judge_gives_a_stored_run_its_verdict_again():
    assert run_source(edited(DETECTOR, {BACK: f'{BACK} + 5'}), '--no-explain').exit_code == 1
    assert run('judge', 'parity') == 1
    assert run('judge', 'parity', '--tolerance', 'max_shift_px=1') == 1


def test_one_large_photograph_does_not_loosen_the_limit_for_the_others():
    cv2.imwrite('large.jpg', cv2.resize(cv2.imread(str(FEW_IMAGES[0])), None, fx=8, fy=8))
    images = ['large.jpg', *FEW_IMAGES[1:]]
    assert run_source(DETECTOR, arguments=images).exit_code == 0
    assert run_source(edited(DETECTOR, {BACK: f'{BACK} + 5'}), '--no-explain', arguments=images).exit_code == 1


@pytest.mark.thorough
def test_a_script_may_draw_weaker_boxes_than_the_users_decoder_gives():
    Path('decoder.py').write_text(DECODER)
    flags = ['--task', 'detection', '--decode', 'decoder.py:boxes', '--model-input', 'channel_order=rgb', 'std=255']
    assert run_source(DETECTOR, *flags).exit_code == 0
    assert run_source(edited(DETECTOR, WRONG['padding forgotten'][0]), *flags).causes() == {'app_rescale'}
