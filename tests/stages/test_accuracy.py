"""Datasets as the source of samples, and mAP beside parity."""

import json

import pytest
from mmengine import Config
from mmengine.runner import Runner

from tests.zoo import IMAGES, ZOO, Case

ANNOTATIONS = ZOO / 'annotations.json'
DATASET = {
    'test_dataloader.dataset.ann_file': str(ANNOTATIONS),
    'test_dataloader.dataset.data_root': None,
    'test_dataloader.dataset.data_prefix': dict(img=str(IMAGES)),
    'test_dataloader.num_workers': 0,
    'test_dataloader.persistent_workers': False,
    'test_evaluator.ann_file': str(ANNOTATIONS),
}


@pytest.mark.slow
def test_box_and_mask_map_are_those_of_mmdets_test_loop(exported, tmp_path):
    case = Case.of('mask_rcnn', 'ort_masks').changed(tmp_path, model=DATASET)
    file = exported('mask_rcnn', 'ort_masks')
    outcome = case.check([file], tmp_path / 'report', '--test-dataloader', '--no-explain', images=())
    config = Config.fromfile(case.model_cfg)
    config.merge_from_dict(dict(load_from=str(case.checkpoint), work_dir=str(tmp_path / 'mmdet')))
    expected = Runner.from_cfg(config).test()
    assert [row['metric'] for row in outcome.stage['accuracy']] == ['bbox', 'segm']
    for row in outcome.stage['accuracy']:
        pytorch, onnx = row['models']
        assert round(pytorch['map'], 3) == expected[f'coco/{row["metric"]}_mAP']
        assert round(pytorch['by_size']['medium'], 3) == expected[f'coco/{row["metric"]}_mAP_m']
        assert set(onnx['by_class']) == {'box', 'disc', 'wedge'}
        assert row['drop_interval'][0] <= row['drop'] <= row['drop_interval'][1]
    assert not any('no masks' in item['text'] for item in outcome.stage['attachments'])
    assert 'Mask mAP' in (tmp_path / 'report' / 'report.html').read_text(encoding='utf-8')


def test_a_drop_in_map_fails_although_the_boxes_pass(exported, tmp_path):
    lenient = dict(stages=[dict(type='DetectionParity', after='torch2onnx', tolerance=dict(min_share=0.0))])
    case = Case.of('faster_rcnn_hrnet').changed(tmp_path, deploy=dict(parity_config=lenient))
    file, flags = exported('faster_rcnn_hrnet'), ('--no-explain', '--max-map-drop')
    outcome = case.check([file], tmp_path / 'report', *flags, '0', images=[ANNOTATIONS])
    assert (outcome.exit_code, outcome.stage['reason'][:17]) == (1, 'The box mAP drops')
    assert case.check([file], tmp_path / 'report', *flags, '0.5', images=[ANNOTATIONS]).exit_code == 0


def test_a_gate_on_map_needs_annotations(exported, tmp_path):
    outcome = Case.of('yolox').check([exported('yolox')], tmp_path, '--max-map-drop', '0.01')
    assert (outcome.exit_code, 'needs annotations' in outcome.report['error']) == (2, True)


def test_a_seeded_subset_is_the_same_each_time_and_a_pass_states_its_strength(exported, tmp_path):
    def drawn(seed):
        outcome = Case.of('yolox').check(
            [exported('yolox')], tmp_path, '--subset', 4, '--seed', seed, images=[ANNOTATIONS]
        )
        assert (outcome.exit_code, outcome.stage['accuracy'][0]['images']) == (0, 4)
        return list(json.loads((tmp_path / 'run' / 'samples.json').read_text()))

    assert drawn(1) == drawn(1) != drawn(2)
    assert 'Strength' in (tmp_path / 'summary.md').read_text(encoding='utf-8')
