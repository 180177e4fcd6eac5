"""Each cause that the zoo's stock settings hide is proven once a setting brings it out."""

import pytest
import torch

from tests.advice import follow_advice
from tests.zoo import FEW_IMAGES, Case, scaled_pipeline, thorough_among

TEST = 'model.test_cfg'
NMS = 'codebase_config.post_processing'
RPN = {'clip_to_padded', 'rpn_nms_across_levels', 'rpn_score_thr'}
FAITHFUL = 'mmdeploy_parity.repair.faithful'
LOW_THRESHOLD = {'parity_config': {'score_threshold': 0.06}}

# cause: (model, deploy config, changes to the model config, changes to the deploy config, other causes allowed)
CASES = {
    'per_class_cap': ('ssd', 'ort_dynamic', {}, {f'{NMS}.max_output_boxes_per_class': 1}, set()),
    'pre_top_k': ('ssd', 'ort_dynamic', {}, {f'{NMS}.pre_top_k': 4}, set()),
    'keep_top_k': ('yolox', 'ort_dynamic', {}, {f'{NMS}.keep_top_k': 3}, set()),
    'min_bbox_size_ignored': ('ssd', 'ort_dynamic', {f'{TEST}.min_bbox_size': 50}, {}, set()),
    'nms_options_ignored': ('ssd', 'ort_dynamic', {f'{TEST}.nms.max_num': 2}, {}, set()),
    'nms_pre_per_anchor': ('fcos', 'ort_dynamic', {f'{TEST}.nms_pre': 4}, {}, {'clip_to_padded'}),
    'softmax_double_slice': ('ssd', 'ort_dynamic', {f'{TEST}.nms_pre': 3}, {}, {'nms_pre_per_anchor'}),
    'nms_pre_ignored': ('rtmdet', 'ort_dynamic', {f'{TEST}.nms_pre': 5}, {}, {'boxes_not_clipped'}),
    'score_thr_after_centerness': ('atss', 'ort_dynamic', {f'{TEST}.score_thr': 0.45}, {}, {'clip_to_padded'}),
    'yolov3_thresholds_ignored': ('yolov3', 'ort_dynamic', {f'{TEST}.conf_thr': 0.95}, {}, set()),
    'yolov3_nms_pre_ignored': ('yolov3', 'ort_dynamic', {f'{TEST}.nms_pre': 3}, {}, {'yolov3_thresholds_ignored'}),
    'multi_label': ('yolox', 'ort_dynamic', {}, {'parity_config': {'score_threshold': 0.012}}, set()),
    'input_size_changed': ('ssd', 'ort_static_192', {}, {}, set()),
    'test_pipeline_differs': ('ssd', 'ort_dynamic', {'test_pipeline': scaled_pipeline('ssd', (192, 192))}, {}, set()),
    'mask_thr_fixed': ('mask_rcnn', 'ort_masks', {f'{TEST}.rcnn.mask_thr_binary': 0.8}, {}, RPN),
    'mask_resized_nearest': (
        'mask_rcnn',
        'ort_masks',
        {},
        {f'{NMS}.export_postprocess_mask': True, 'onnx_config.opset_version': 16},
        RPN,
    ),
    'cascade_mask_logit_mean': ('cascade_mask_rcnn', 'ort_masks', {}, LOW_THRESHOLD, RPN),
    'head_override_ignored': ('atss', 'ort_dynamic', {'model.bbox_head.type': 'PAAHead'}, {}, {'clip_to_padded'}),
    'custom_activation_ignored': (
        'ssd',
        'ort_dynamic',
        {'model.bbox_head.type': 'TemperedSSDHead', 'custom_imports': dict(imports=['tests.explain.tempered_head'])},
        {},
        set(),
    ),
    'rpn_dummy_proposal': (
        'faster_rcnn_hrnet',
        'ort_dynamic',
        {f'{TEST}.rcnn.score_thr': 0.001},
        {'onnx_config.opset_version': 16, 'parity_config': {'score_threshold': 0.002}},
        RPN | {'argmax_class_box', 'batch_crosstalk'},
    ),
    'roi_align_min_size': (
        'faster_rcnn_hrnet',
        'ort_dynamic',
        {'model.data_preprocessor.pad_value': -1e-12},
        {**LOW_THRESHOLD, 'codebase_config.faithful': True, 'custom_imports': dict(imports=[FAITHFUL])},
        set(),
    ),
    'argmax_class_box': (
        'mask_rcnn',
        'ort_dynamic',
        {f'{TEST}.rcnn.score_thr': 0.002},
        {'parity_config': {'score_threshold': 0.005}, 'onnx_config.output_names': ['dets', 'labels', 'masks']},
        RPN | {'rpn_dummy_proposal', 'roi_align_min_size', 'batch_crosstalk', 'min_bbox_size_ignored'},
    ),
}

# A repair costs an export. These have one that no other test makes; the rest are accepted, which must close the gap.
REPAIRED = {'custom_activation_ignored', 'per_class_cap', 'pre_top_k', 'test_pipeline_differs'}


COSTLY = (
    *('cascade_mask_logit_mean', 'mask_thr_fixed', 'argmax_class_box', 'per_class_cap', 'rpn_dummy_proposal'),
    *('mask_resized_nearest', 'custom_activation_ignored', 'roi_align_min_size', 'pre_top_k'),
)


@pytest.mark.slow
@pytest.mark.parametrize('cause', thorough_among(CASES, *COSTLY))
def test_cause_is_proven_and_repairing_or_accepting_it_ends_in_a_pass(cause, tmp_path, capfd):
    model, deploy, model_changes, deploy_changes, others = CASES[cause]
    case = Case.of(model, deploy).changed(tmp_path, model=model_changes, deploy=deploy_changes)
    outcome = case.deploy(tmp_path / 'work', images=FEW_IMAGES)
    assert outcome.causes() - others == {cause}
    assert not outcome.stage['unexplained']

    def run_again(number, *flags):
        return case.check([tmp_path / 'work' / 'end2end.onnx'], tmp_path / f'again_{number}', *flags, images=FEW_IMAGES)

    if cause in REPAIRED:
        followed = follow_advice(outcome, run_again, capfd)
        assert followed.outcome.exit_code == 0, followed.advice
    else:
        assert run_again(1, '--max-accepted-loss', 1, '--accept', *outcome.causes()).exit_code == 0


@pytest.mark.slow
def test_the_mask_of_a_box_with_no_width_is_proven(tmp_path):
    case = Case.of('mask_rcnn', 'ort_masks')
    content = torch.load(case.checkpoint)
    content['state_dict']['roi_head.bbox_head.fc_reg.bias'][::4] = -1e4  # Every box is clipped at the left edge.
    content['state_dict']['roi_head.mask_head.conv_logits.bias'] += 1e3
    case.checkpoint = tmp_path / 'empty_boxes.pth'
    torch.save(content, case.checkpoint)
    assert 'empty_box_mask' in case.deploy(tmp_path / 'work', images=FEW_IMAGES[:2]).causes()
