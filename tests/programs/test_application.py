"""The user's own program, as a function and as the results file that it writes."""

import json
import re

import pytest

from tests.programs.apps import causes_of, proven, results_of, write_app, write_results
from tests.zoo import FEW_IMAGES, IMAGES, ZOO, Case, run

pytestmark = pytest.mark.slow

YOLOX = Case.of('yolox')


@pytest.fixture
def check(exported, tmp_path):
    """Check an application with some faults, and its results. Return the outcome and those two stages."""

    def checking(family, faults, *flags):
        app = write_app(tmp_path, exported(family), family, faults)
        results = write_results(tmp_path, results_of(app, FEW_IMAGES))
        flags = ('--app', f'{app}:detect', '--results', results, *flags)
        outcome = Case.of(family).check([exported(family)], tmp_path / 'report', *flags, images=FEW_IMAGES)
        return outcome, outcome.report['stages'][1:]

    return checking


def blamed(stage):
    return [step['step'] for step in stage['ladder'] if step['differs'] and 'program' in step['step']]


@pytest.mark.parametrize('family', ['yolox', 'retinanet', 'ssd'])
def test_a_right_program_passes(check, family):
    outcome, stages = check(family, [])
    assert [(stage['runtime'], stage['verdict']) for stage in stages] == [('application', 'pass'), ('results', 'pass')]
    assert not any('wrapper' in sentence for stage in stages for sentence in stage['not_checked'])
    assert len({stage['outputs']['converted'] for stage in outcome.report['stages']}) == 3


@pytest.mark.parametrize(
    ('family', 'faults'),
    [
        ('yolox', ['colours', 'centred', 'offset']),
        ('yolox', ['stretch', 'xywh', 'label']),
        ('yolox', ['size', 'clip', 'whole']),
        ('retinanet', ['pad value', 'factor']),
        ('retinanet', ['centred', 'nms']),
        ('ssd', ['stretch', 'colours']),
        ('retinanet', ['mean', 'xywh']),
        ('ssd', ['scale', 'nearest']),
    ],
    ids=str,
)
def test_faults_are_proven_with_the_tensors_and_without(check, family, faults):
    for stage in check(family, faults)[1]:
        assert (stage['verdict'], proven(stage), stage['unexplained']) == ('fail', causes_of(family, faults), False)
        for cause in stage['causes']:
            assert cause['experiment']['gap_without']['share'] == 1 > cause['experiment']['gap_with']['share']


def test_a_threshold_is_a_fault_of_a_function_and_the_cut_off_of_a_file(check):
    _, (application, results) = check('yolox', ['threshold'])
    assert (proven(application), application['unexplained']) == ({'app_threshold'}, False)
    assert (results['verdict'], results['score_threshold'] > 0.7) == ('pass', True)
    assert f'Scores below {results["score_threshold"]:g}' in ' '.join(results['not_checked'])


def test_an_unknown_fault_is_placed_and_unexplained(check):
    for stage in check('yolox', ['nudge'])[1]:
        assert (stage['causes'], stage['unexplained'], blamed(stage)) == ([], True, ["your program's post-processing"])


@pytest.mark.parametrize(
    ('faults', 'cause'), [(['blur', 'label'], 'app_label_offset'), (['colours', 'nudge'], 'input_channel_order')]
)
def test_one_half_is_proven_though_the_other_is_unknown(exported, tmp_path, faults, cause):
    app = write_app(tmp_path, exported('yolox'), 'yolox', faults)
    flags = ('--app', f'{app}:detect', '--accept', cause)
    stage = YOLOX.check([exported('yolox')], tmp_path / 'report', *flags, images=FEW_IMAGES).stage
    assert [(one['id'], one['status']) for one in stage['causes']] == [(cause, 'proven')]
    assert (stage['verdict'], stage['unexplained'], len(blamed(stage))) == ('fail', True, 2)


def test_a_program_that_finds_nothing_is_explained_by_its_tensors(exported, tmp_path):
    app = write_app(tmp_path, exported('yolox'), 'yolox', ['scale'])
    outcome = YOLOX.check([exported('yolox')], tmp_path / 'report', '--app', f'{app}:detect', images=FEW_IMAGES)
    assert outcome.causes() == {'input_normalized_twice'}


def test_accepting_one_fault_leaves_the_other(check):
    outcome, stages = check('yolox', ['clip', 'label'], '--accept', 'app_clip')
    assert (outcome.exit_code, [proven(stage) for stage in stages]) == (1, [{'app_label_offset'}] * 2)
    outcome, _ = check('yolox', ['clip'], '--accept', 'app_clip')
    assert (outcome.exit_code, outcome.causes('accepted')) == (0, {'app_clip'})
    assert run('judge', outcome.report_dir, '--report-dir', outcome.report_dir.with_name('again')) == 0


def test_a_repair_of_the_model_does_not_clear_the_program(check):
    outcome, _ = check('retinanet', ['label'], '--fix')
    repair = outcome.report['repair']
    assert (outcome.exit_code, repair['applied'], repair['remaining']) == (1, ['clip_to_padded'], ['app_label_offset'])


@pytest.mark.parametrize(
    ('body', 'message'),
    [
        ('return 1 / 0', 'raised ZeroDivisionError in line 3'),
        ('return [1]', 'returned a list. It must return dict'),
        ('return dict(boxes=[[1, 2, 3, 4, 0.5]], scores=[1], labels=[0])', r'boxes of the shape \[1, 5\]'),
        ('os.abort()', 'crashed'),
        ('time.sleep(1000)', 'gave no answer in 5 s'),
    ],
)
def test_a_broken_function_costs_no_other_stage(exported, tmp_path, body, message):
    (tmp_path / 'app.py').write_text(f'import os, time  # 检测\r\ndef detect(path):\r\n    {body}\r\n', encoding='gbk')
    settings = dict(app=f'{tmp_path / "app.py"}:detect', app_seconds=5 if 'sleep' in body else 600)
    case = YOLOX.changed(tmp_path, deploy={'parity_config': settings})
    outcome = case.check([exported('yolox')], tmp_path / 'report', images=FEW_IMAGES[:2])
    assert (outcome.exit_code, [stage['verdict'] for stage in outcome.report['stages']]) == (
        3,
        ['pass', 'inconclusive'],
    )
    assert outcome.stage['runtime'] == 'application'
    assert re.search(message, outcome.stage['error'])


def test_a_function_that_raises_on_one_image_fails(exported, tmp_path):
    app = write_app(tmp_path, exported('yolox'), 'yolox')
    with app.open('a') as file:
        file.write("def picky(path):\n    assert '02' not in path, 'no'\n    return detect(path)\n")
    stage = YOLOX.check([exported('yolox')], tmp_path / 'report', '--app', f'{app}:picky', images=FEW_IMAGES[:3]).stage
    assert (stage['verdict'], stage['causes']) == ('fail', [])
    assert stage['reason'].startswith('No result for 1 of 3 images. On 02.jpg')


@pytest.mark.parametrize('entry', ['app.py', 'app.py:infer', 'absent.py:detect'])
def test_a_function_that_is_not_there_is_bad_input(exported, tmp_path, entry):
    write_app(tmp_path, '', 'yolox')
    assert YOLOX.check([exported('yolox')], tmp_path / 'report', '--app', tmp_path / entry).exit_code == 2


@pytest.fixture(scope='module')
def entries(exported, tmp_path_factory):
    return results_of(write_app(tmp_path_factory.mktemp('app'), exported('yolox'), 'yolox'), FEW_IMAGES)


def check_results(exported, folder, entries, images=FEW_IMAGES, encoding='utf-8'):
    flags = ('--results', write_results(folder, entries, encoding), '--image-root', IMAGES)
    return YOLOX.check([exported('yolox')], folder / 'report', *flags, images=images)


def test_a_file_from_windows_that_covers_some_images(exported, tmp_path, entries):
    some = [
        {**entry, 'image_id': f'D:\\图片\\{entry["image_id"]}'} for entry in entries if entry['image_id'] != '02.jpg'
    ]
    outcome = check_results(exported, tmp_path, some, FEW_IMAGES[:4], 'gbk')
    assert (outcome.exit_code, [stage['summary']['samples'] for stage in outcome.report['stages']]) == (3, [4, 3])
    assert (outcome.stage['summary']['share'], 'no entry for 1 image' in outcome.stage['reason']) == (1, True)
    assert outcome.stage['not_checked'][0].startswith('1 of 4 images (02.jpg)')


@pytest.mark.parametrize('annotated', [True, False])
def test_a_coco_file_gives_the_ids(exported, tmp_path, entries, annotated):
    coco = json.loads((ZOO / 'annotations.json').read_text())
    coco['images'] = [image for image in coco['images'] if image['file_name'][-6:] in {one.name for one in FEW_IMAGES}]
    ids = {image['file_name'][-6:]: image['id'] for image in coco['images']}
    with_holes = dict(zip((category['id'] for category in coco['categories']), (1, 3, 7)))
    for image in coco['images']:
        image['file_name'] = image['file_name'][-6:]
    for row, key in [(one, 'id') for one in coco['categories']] + [(one, 'category_id') for one in coco['annotations']]:
        row[key] = with_holes[row[key]]
    coco['annotations'] = [row for row in coco['annotations'] if annotated and row['image_id'] in ids.values()]
    (tmp_path / 'coco.json').write_text(json.dumps(coco))
    # The one with annotations is right, and the other writes its labels from 1 for the ids.
    categories = (1, 3, 7) if annotated else (1, 2, 3)
    rows = [{**one, 'image_id': ids[one['image_id']], 'category_id': categories[one['category_id']]} for one in entries]
    outcome = check_results(exported, tmp_path, rows, [tmp_path / 'coco.json'])
    assert (outcome.exit_code, outcome.causes()) == ((0, set()) if annotated else (1, {'app_label_offset'}))
    assert bool(outcome.stage['accuracy']) == annotated


@pytest.mark.parametrize(
    ('change', 'message'),
    [({'image_id': 7}, 'No image_id'), ({'category_id': 50}, 'No category_id'), ({'bbox': [1]}, 'wrong form')],
)
def test_results_that_match_nothing_are_bad_input(exported, tmp_path, entries, change, message):
    outcome = check_results(exported, tmp_path, [{**entry, **change} for entry in entries])
    assert (outcome.exit_code, message in outcome.report['error']) == (2, True)
