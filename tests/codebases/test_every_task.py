"""What detectors and the other tasks share: probes, results files, a limit on the metric, and three slips at once."""

import importlib
import json

import cv2
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from pycocotools import mask

from mmdeploy_parity.samples.task_results import FORMATS
from tests.codebases.cases import HEATMAP, KEYPOINTS, findings
from tests.zoo import EXPORT_IMAGE, FEW_IMAGES, Outcome, run

pytestmark = pytest.mark.slow

IMAGES = FEW_IMAGES[:3]
AS_WRAPPED = '--accept', 'argmax_before_resize'


def with_prelude(file, target, nodes, **constants):
    """Save a file whose network reads "edited", which the nodes make from "input"."""
    model = onnx.load(file)
    for node in model.graph.node:
        node.input[:] = ['edited' if name == 'input' else name for name in node.input]
    for position, (kind, inputs, output, attributes) in enumerate(nodes):
        model.graph.node.insert(position, helper.make_node(kind, inputs, [output], **attributes))
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = 'batch'
    onnx.save(model, target)
    return target


MIXING = [('ReduceMean', ['input'], 'mean', dict(axes=[0])), ('Mean', ['input', 'mean'], 'edited', {})]


def probes(stage):
    return {probe['name'].split(' of ')[0]: probe['verdict'] for probe in stage['probes']}


def test_a_sound_segmentor_passes_both_probes(scoring_segmentor, tmp_path):
    case, file = scoring_segmentor
    stage = case.check([file], tmp_path, *AS_WRAPPED, images=[EXPORT_IMAGE]).stage
    assert (stage['verdict'], probes(stage)) == ('pass', {'other sizes': 'pass', 'a batch': 'pass'})


def test_a_segmentor_that_is_wrong_at_other_sizes_does_not_pass_on_one(scoring_segmentor, tmp_path):
    case, file = scoring_segmentor
    height, width = cv2.imread(str(EXPORT_IMAGE)).shape[:2]
    factor = min(256 / max(height, width), 120 / min(height, width))
    shape = np.array([0, 3, int(height * factor + 0.5), int(width * factor + 0.5)])
    frozen = with_prelude(file, tmp_path / 'a.onnx', [('Reshape', ['input', 'shape'], 'edited', {})], shape=shape)
    stage = case.check([frozen], tmp_path / 'r', '--no-explain', *AS_WRAPPED, images=[EXPORT_IMAGE]).stage
    assert (stage['verdict'], stage['summary']['changed'], probes(stage)['other sizes']) == ('fail', 0, 'fail')


def test_rows_that_mix_are_proven_unless_max_shape_allows_only_one(heatmap_file, tmp_path):
    mixing = with_prelude(heatmap_file, tmp_path / 'a.onnx', MIXING)
    assert findings([HEATMAP.check([mixing], tmp_path / 'r', images=IMAGES).stage]) == [('fail', {'batch_crosstalk'})]
    profile = dict.fromkeys(['min_shape', 'opt_shape', 'max_shape'], (1, 3, 64, 48))
    single = HEATMAP.changed(tmp_path, deploy={'backend_config.model_inputs': [dict(input_shapes=dict(input=profile))]})
    stage = single.check([mixing], tmp_path / 'r', images=IMAGES).stage
    assert (stage['verdict'], stage['probes']) == ('pass', [])


@pytest.fixture
def program(monkeypatch):
    def load(file, slips=''):
        monkeypatch.setenv('MODEL', str(file))
        monkeypatch.setenv('SLIPS', slips)
        return importlib.reload(importlib.import_module('tests.codebases.apps'))

    return load


def write(folder, entries):
    (folder / 'results.json').write_text(json.dumps(entries))
    return folder / 'results.json'


def encoded(labels, name):
    for label in np.unique(labels).tolist():
        runs = mask.encode(np.asfortranarray(labels == label, np.uint8))
        yield dict(image_id=name, category_id=label, segmentation=dict(runs, counts=runs['counts'].decode()))


def test_label_maps_as_runs_or_as_pictures(scoring_segmentor, program, tmp_path):
    case, file = scoring_segmentor
    maps = {image.name: program(file).segment(str(image)).argmax(0) for image in IMAGES}
    first, *others = maps
    cv2.imwrite(str(tmp_path / 'first.png'), maps[first].astype(np.uint8))
    entries = [
        dict(image_id=first, file_name='first.png'),
        *(row for name in others for row in encoded(maps[name], name)),
    ]
    stage = case.check([file], tmp_path / 'r', '--results', write(tmp_path, entries), images=IMAGES).stage
    assert (stage['runtime'], stage['verdict'], stage['summary']['samples']) == ('results', 'pass', 3)
    stage = case.check([file], tmp_path / 'r', '--results', write(tmp_path, entries[1:]), images=IMAGES).stage
    assert (stage['verdict'], 'no entry for 1 image' in stage['reason']) == ('inconclusive', True)


@pytest.mark.thorough
def test_three_slips_with_the_filter_among_them(scoring_segmentor, program, tmp_path):
    case, file = scoring_segmentor
    segment = program(file, 'nearest bgr').segment
    entries = [row for image in IMAGES for row in encoded(segment(str(image)).argmax(0) + 1, image.name)]
    stage = case.check([file], tmp_path / 'r', '--results', write(tmp_path, entries), images=IMAGES).stage
    assert findings([stage]) == [('fail', {'app_resize', 'input_channel_order', 'app_label_offset'})]


def test_keypoints_go_to_their_objects_and_the_metric_has_a_limit(heatmap_file, program, tmp_path):
    coco, estimate = json.loads(KEYPOINTS[0].read_text()), program(heatmap_file, 'bicubic bgr').estimate_pose
    files = {image['id']: KEYPOINTS[0].parent / 'images' / image['file_name'] for image in coco['images']}
    entries = []
    for row in reversed(coco['annotations']):
        x, y, width, height = row['bbox']
        path = str(files[row['image_id']])
        last = np.array(cv2.imread(path).shape[1::-1] * 2) - 1  # mmpose clips each box to these.
        found = estimate(path, np.clip([x, y, x + width, y + height], 0, last))
        entries.append(
            dict(image_id=row['image_id'], keypoints=np.c_[found['keypoints'], found['scores']].ravel().tolist())
        )
    flags = '--results', write(tmp_path, entries), '--max-metric-drop', 0.5
    stage = HEATMAP.check([heatmap_file], tmp_path / 'r', *flags, images=KEYPOINTS).stage
    assert findings([stage]) == [('fail', {'app_resize', 'input_channel_order', 'app_rounding'})]
    (ap,) = (row for row in stage['metrics'] if row['name'] == 'coco/AP')
    assert ap['drop'] == pytest.approx(ap['values']['PyTorch'] - ap['values']['results fp32']) and ap['drop'] > 0.002

    def judged(limit):
        loose = '--tolerance', 'min_share=0', '--max-map-drop', limit, '--report-dir', tmp_path / 'judged'
        return Outcome(run('judge', tmp_path / 'r', *loose), tmp_path / 'judged').stage

    assert judged(ap['drop'] + 0.001)['verdict'] == 'pass'
    assert 'coco/AP drops by' in judged(ap['drop'] - 0.001)['reason']


def test_a_limit_needs_labels_and_a_file_the_right_form(heatmap_file, tmp_path, capfd):
    boxes = write(tmp_path, [dict(image_id=IMAGES[0].name, bbox=[0, 0, 5, 5], score=1, category_id=0)])
    for flags, advice in ((('--max-map-drop', 0.1), '--test-dataloader'), (('--results', boxes), "no 'keypoints'")):
        assert HEATMAP.check([heatmap_file], tmp_path / 'r', *flags, images=IMAGES).exit_code == 2
        assert advice in ' '.join(capfd.readouterr().err.split())


def test_class_scores_come_as_rows_or_as_one_list(tmp_path):
    read = FORMATS['classification'].read
    (rows,) = read([dict(category_id=7, score=0.6), dict(category_id=2, score=0.3)], tmp_path)
    assert (rows['labels'].tolist(), rows['scores'].tolist()) == ([7, 2], [0.6, 0.3])
    assert read([dict(scores=[0.25, 0.75])], tmp_path)[0]['scores'].tolist() == [0.25, 0.75]
    with pytest.raises(ValueError, match='twice'):
        read([dict(category_id=7, score=0.6)] * 2, tmp_path)
