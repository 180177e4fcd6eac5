"""What docs/api.md promises: its names import, and its objects have the attributes that the manual uses."""

import importlib.util
import inspect

import pytest

from mmdeploy_parity.cli.main import build_parser
from mmdeploy_parity.explain.causes.catalogue import all_causes
from mmdeploy_parity.tasks import table  # noqa: F401 - it fills the catalogue
from tests.custom_stages import with_stages
from tests.zoo import FEW_IMAGES, Case

NAMES = [
    'api.check_module',
    'api.check_task',
    'api.Task',
    'api.Runtime',
    'errors.ParityError',
    'errors.InputError',
    'registry.STAGES',
    'registry.CAUSES',
    'stages.base.Stage',
    'explain.causes.detector.DetectorCause',
    'runners.reference.Imitation',
]
MODULES = [
    'hooks',
    'repair.faithful',
    *(f'repair.codebases.{name}' for name in ('segmentation', 'pose', 'classification')),
]
CAUSE_IDS = """
    adaptive_pool_approximated app_box_format app_clip app_label_offset app_nms app_padding app_rescale app_resize
    app_rounding app_softmax app_threshold argmax_before_resize argmax_class_box batch_crosstalk best_class_only
    boxes_not_clipped calibration_channel_order calibration_range_mismatch calibration_too_small cascade_mask_logit_mean
    checkpoint_mismatch clamp_negative_coords class_agnostic_ignored clip_to_padded custom_activation_ignored
    empty_box_mask fixed_input_shape flip_test_dropped fp16_cancellation fp16_overflow fp16_underflow
    head_override_ignored host_nms_defaults input_channel_order input_dtype input_layout input_mean_std
    input_normalized_twice input_not_normalized input_order input_size_changed keep_ratio_dropped keep_top_k
    keypoint_indices_dropped mask_resized_nearest mask_resized_on_host mask_thr_fixed min_bbox_size_ignored
    module_missing multi_label nms_options_ignored nms_pre_ignored nms_pre_per_anchor nms_type_ignored operator_mismatch
    operator_unsupported opset_unsupported output_order pad_enlarged padding_not_cropped per_class_cap pre_top_k
    preprocessor_differs quant_diffuse_error quant_sensitive_layer roi_align_min_size rpn_dummy_proposal
    rpn_nms_across_levels rpn_score_thr score_thr_after_centerness sdk_align_corners sdk_blur_kernel sdk_box_padding
    sdk_center_crop sdk_channel_order sdk_clip sdk_crop sdk_dark_dropped sdk_interpolation sdk_letterbox sdk_mask_paste
    sdk_mask_race sdk_min_bbox_size sdk_normalize sdk_pad_channel sdk_pad_value sdk_padding_dropped sdk_peak_not_refined
    sdk_resize_backend sdk_resize_edge sdk_resize_rounding sdk_steps_dropped sdk_udp sdk_udp_refinement selection_ties
    shared_quant_scale sigmoid_tail slide_mode_dropped softmax_double_slice test_pipeline_differs traced_shape_constant
    yolov3_nms_pre_ignored yolov3_thresholds_ignored
    ceil_mode_refused empty_row_kept exported_in_train_mode head_activation_dropped inplace_write_lost
    kernel_shape_unknown opset_too_low traced_branch traced_loop traced_state_constant traced_value_constant
"""
COMMON = (
    '--report-dir --accept --no-explain --no-cache --fix --fix-builds --fix-seconds --rknn-python --explain-seconds '
    '--max-accepted-loss --verbose'
)
WITH_CONFIGS = (
    f'{COMMON} --test-img --quant-image-dir --device --test-dataloader --image-root --subset --seed --max-map-drop '
    '--max-metric-drop --launcher --cfg-options --app --results --sdk --bundle --recorded'
)
FLAGS = {
    'deploy': f'{WITH_CONFIGS} --work-dir --dump-info --show --log-level --calib-dataset-cfg --quant --uri',
    'check': f'{WITH_CONFIGS} --model',
    'tensors': f'{COMMON} --inputs --rknn --fed --bundle --recorded --task --decode --model-input --anchors --nms-iou '
    '--score-threshold --image-root --max-map-drop --app --results',
    'run': f'{COMMON} --inputs --model --max-samples --script-seconds --task --decode --model-input --anchors '
    '--nms-iou --score-threshold --image-root --max-map-drop --app --results',
    'judge': '--tolerance --score-threshold --max-map-drop --after --report-dir --verbose',
    'causes': '--help',
    'install-rknn': '--python',
    'doctor': '--rknn-python',
}


@pytest.mark.parametrize('name', NAMES)
def test_the_name_imports(name):
    module, _, attribute = name.rpartition('.')
    assert hasattr(importlib.import_module(f'mmdeploy_parity.{module}'), attribute)


@pytest.mark.parametrize('name', MODULES)
def test_the_module_that_saved_configs_import_is_there(name):
    assert importlib.util.find_spec(f'mmdeploy_parity.{name}')


def test_every_released_cause_keeps_its_id_and_has_a_summary_that_fits_a_row():
    summaries = {cause.id: cause.summary for cause in all_causes()}
    assert len(CAUSE_IDS.split()) == 114
    assert all(0 < len(summaries[cause_id]) <= 55 for cause_id in CAUSE_IDS.split())


@pytest.mark.parametrize('command', FLAGS)
def test_the_released_flags_are_there(command, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args([command, '--help'])
    assert set(FLAGS[command].split()) <= set(capsys.readouterr().out.split())


def test_check_module_takes_its_released_arguments():
    from mmdeploy_parity.api import check_module

    released = 'rknn onnx_file fed report_dir accept explain fix fix_builds fix_seconds bundle recorded rknn_python'
    released += ' task decode explain_seconds max_accepted_loss verbose'
    released += ' model_input anchors nms_iou score_threshold app results image_root max_map_drop'
    parameters = list(inspect.signature(check_module).parameters)
    assert parameters[:2] == ['module', 'samples']
    assert set(released.split()) <= set(parameters)


def test_a_stage_of_ones_own_sees_what_the_manual_says(exported, tmp_path):
    case = Case.of('ssd').changed(tmp_path, deploy=with_stages(('ReadsTheJob', 'torch2onnx')))
    outcome = case.check([exported('ssd')], tmp_path / 'report', images=FEW_IMAGES[:2])
    assert outcome.stage['reason'] == 'onnxruntime 01.jpg 02.jpg SingleStageDetector end2end.onnx onnxruntime fp32'
