"""Through `deploy`, `check`, `--app`, `--results` and `judge`, with the zoo's models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from mmdeploy_parity.compare.final.segmentation import label_map
from mmdeploy_parity.compare.kinds import comparator_of
from mmdeploy_parity.store.stored_run import StoredRun
from tests.codebases.cases import HEATMAP, SEGMENTOR
from tests.programs.apps import write_results
from tests.zoo import FEW_IMAGES, ROOT, Case, Outcome, run

pytestmark = pytest.mark.slow

IMAGES = FEW_IMAGES[:4]
YOLOV3 = Case.of('yolov3')


def stored(outcome, side):
    """Return one side's results in a run's first stage, by the image's name."""
    opened = StoredRun.open(outcome.report_dir)
    stage = opened.report.stages[0]
    return opened.predictions(getattr(stage.outputs, side), comparator_of(stage))


def verdicts(outcome):
    return [stage['verdict'] for stage in outcome.report['stages']]


@pytest.fixture
def app(tmp_path, monkeypatch):
    def flags(results):
        (tmp_path / 'replayed.json').write_text(json.dumps(results, default=np.ndarray.tolist))
        monkeypatch.setenv('RESULTS', str(tmp_path / 'replayed.json'))
        return ['--app', f'{Path(__file__).with_name("replay.py")}:replay']

    return flags


@pytest.fixture(scope='module')
def plain(exported, tmp_path_factory):
    return YOLOV3.check([exported('yolov3')], tmp_path_factory.mktemp('plain'), '--no-explain', images=IMAGES)


@pytest.fixture(scope='module')
def right(plain):
    found = stored(plain, 'converted')
    return {name: dict(boxes=one.boxes, scores=one.scores, labels=one.labels) for name, one in found.items()}


@pytest.fixture
def check(exported, tmp_path):
    def checking(*flags, name='report'):
        return YOLOV3.check([exported('yolov3')], tmp_path / name, *flags, images=IMAGES)

    return checking


def entries(results, image_id=str):
    rows = []
    for name, found in results.items():
        for box, score, label in zip(*(found[key].tolist() for key in ('boxes', 'scores', 'labels'))):
            sized = [*box[:2], box[2] - box[0], box[3] - box[1]]
            rows.append(dict(image_id=image_id(name), category_id=label, bbox=sized, score=score))
    return rows


def changed(key, change):
    return lambda results: {name: {**found, key: change(found[key])} for name, found in results.items()}


def emptied(results):
    name = IMAGES[1].name
    return {**results, name: {key: values[:0] for key, values in results[name].items()}}


# A cause that is near a corruption must not excuse it. Tiny boxes all lie within half a pixel of any fractions.
CORRUPTIONS = {
    'labels': (changed('labels', lambda labels: labels + 2), None),
    'scores': (changed('scores', lambda scores: 100 * scores), None),
    'places': (changed('boxes', lambda boxes: boxes / 1000), 'app_box_format'),
    'missing image': (emptied, None),
    'a constant': (lambda results: dict.fromkeys(results, results[IMAGES[0].name]), None),
}


@pytest.mark.parametrize('corruption', CORRUPTIONS)
def test_no_corruption_of_detections_passes(corruption, right, plain, check, app, tmp_path):
    corrupt, cause = CORRUPTIONS[corruption]
    flags = [*app(corrupt(right)), '--results', write_results(tmp_path, entries(corrupt(right)))]
    outcome = check(*flags, *(['--accept', cause] if cause else ['--no-explain']))
    assert verdicts(outcome)[:2] == ['pass', 'fail']
    assert verdicts(outcome)[2] == ('inconclusive' if corruption == 'missing image' else 'fail')
    assert not any(stage['causes'] for stage in outcome.report['stages'])
    again = Outcome(run('judge', outcome.report_dir), tmp_path / 'report_judged')
    assert verdicts(again) == verdicts(outcome)
    assert run('judge', plain.report_dir, outcome.report_dir) == 1


def test_right_detections_pass_and_judge_pairs_each_program_with_itself(right, check, app, tmp_path):
    wrong = changed('labels', lambda labels: labels + 1)(right)
    outcomes = []
    for name, in_file in (('before', right), ('after', wrong)):
        # In JSON, the number of 01.jpg has no leading zero.
        results = write_results(tmp_path, entries(in_file, lambda name: int(name[:2])))
        outcomes.append(check(*app(right), '--results', results, '--no-explain', name=name))
    assert verdicts(outcomes[0]) == ['pass'] * 3
    assert outcomes[0].stage['summary']['samples'] == len(IMAGES)
    both = Outcome(run('judge', tmp_path / 'after', tmp_path / 'after'), tmp_path / 'after_judged')
    assert verdicts(both) == ['pass'] * 3
    run('judge', tmp_path / 'before', tmp_path / 'after')
    assert verdicts(both) == ['pass', 'pass', 'fail']


def test_a_cut_off_that_leaves_few_objects_does_not_pass(right, check, tmp_path):
    best = max(entries(right), key=lambda entry: entry['score'])
    stage = check('--results', write_results(tmp_path, [best]), '--no-explain').stage
    assert (stage['verdict'], 'no score below' in stage['reason']) == ('inconclusive', True)


def test_an_accepted_cause_that_harms_every_result_fails_unless_that_is_allowed(right, plain, check, tmp_path):
    results = write_results(tmp_path, entries(changed('labels', lambda labels: labels + 1)(right)))
    outcome = check('--results', results, '--accept', 'app_label_offset')
    assert (outcome.exit_code, outcome.stage['accepted_loss']) == (1, 1)
    judged = Outcome(run('judge', outcome.report_dir), tmp_path / 'report_judged')
    assert (judged.exit_code, judged.stage['accepted_loss'], judged.stage['unexplained']) == (1, 1, False)
    assert run('judge', outcome.report_dir, '--tolerance', 'max_accepted_loss=1') == 0
    # Two runs are compared as they ship, and not with their accepted causes undone.
    assert run('judge', plain.report_dir, judged.report_dir) == 1


def edited_copy(outcome, folder, file, edit):
    shutil.copytree(outcome.report_dir, folder)
    content = json.loads((folder / file).read_text(encoding='utf-8'))
    edit(content)
    (folder / file).write_text(json.dumps(content))
    return folder


def test_two_runs_that_share_one_image_do_not_pass(plain, tmp_path):
    def other_images(samples):
        for image in IMAGES[1:]:
            samples[image.name]['sha256'] = image.name

    other = edited_copy(plain, tmp_path / 'other', plain.stage['outputs']['samples'], other_images)
    outcome = Outcome(run('judge', plain.report_dir, other), tmp_path / 'other_judged')
    assert (outcome.exit_code, 'share only 1' in outcome.stage['reason']) == (3, True)


def test_judge_says_when_the_checkpoints_differ(plain, tmp_path):
    def retrain(report):
        next(file for file in report['provenance']['files'] if file['role'] == 'checkpoint')['sha256'] = 'another'

    other = edited_copy(plain, tmp_path / 'other', 'report.json', retrain)
    outcome = Outcome(run('judge', plain.report_dir, other), tmp_path / 'other_judged')
    assert (outcome.exit_code, 'different checkpoints' in outcome.stage['reason']) == (0, True)


@pytest.mark.parametrize(
    ('case', 'stock', 'read', 'corrupt'),
    [
        # The stock export takes the argmax before the resize, which moves every edge.
        (SEGMENTOR, 'fail', label_map, lambda labels: np.roll(labels, 3, axis=1)),
        (HEATMAP, 'pass', lambda found: np.dstack(found[:2])[0], lambda rows: rows * [1, 1, 100]),
    ],
    ids=['segmentation', 'keypoints'],
)
def test_an_application_fails_on_the_image_that_is_corrupted(case, stock, read, corrupt, app, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    deployed = case.deploy(tmp_path / 'out', '--no-explain', images=IMAGES[:2])
    assert verdicts(deployed) == [stock]
    right = {name: read(found) for name, found in stored(deployed, 'reference').items()}
    results = {**right, IMAGES[0].name: corrupt(right[IMAGES[0].name])}
    files = [tmp_path / 'out' / 'end2end.onnx']
    outcome = case.check(files, tmp_path / 'report', *app(results), '--no-explain', images=IMAGES[:2])
    summary = outcome.stage['summary']
    assert (verdicts(outcome), 2 * summary['changed']) == ([stock, 'fail'], summary['results'])
