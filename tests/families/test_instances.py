"""Single-stage instance segmentation and deformable convolution."""

import numpy as np
import onnx
import pytest
import torch

from mmdeploy_parity.repair.faithful.deform import deform_conv
from tests.advice import deploy_and_follow
from tests.zoo import FEW_IMAGES, Case, thorough_among

# model: (deploy config's changes, the causes that are repaired, the one that lies in mmdeploy's wrapper)
CASES = {
    'rtmdet_ins': ({'onnx_config.dynamic_axes': None}, {'boxes_not_clipped'}, 'mask_resized_nearest'),
    'condinst': ({}, {'boxes_not_clipped', 'batch_crosstalk'}, 'mask_resized_nearest'),
    'solov2': (
        {'parity_config': dict(score_threshold=0.06)},
        {'best_class_only', 'batch_crosstalk'},
        'mask_resized_on_host',
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize('model', thorough_among(CASES, 'condinst', 'rtmdet_ins'))
def test_the_graph_is_repaired_and_the_wrappers_masks_are_accepted(model, tmp_path, capfd):
    changes, repaired, on_host = CASES[model]
    case = Case.of(model, 'ort_masks').changed(tmp_path, deploy=changes)
    first, followed = deploy_and_follow(case, tmp_path, capfd, images=FEW_IMAGES[:3])
    assert (first.causes(), first.stage['unexplained']) == ({*repaired, on_host}, False)
    assert (followed.flags, followed.outcome.exit_code) == (['--fix', '--accept', on_host], 0)
    if model == 'solov2':
        assert 'crashes' in next(one['description'] for one in first.stage['causes'] if one['id'] == 'batch_crosstalk')


@pytest.mark.slow
def test_an_operator_that_onnx_runtime_lacks_fails_by_name_and_is_exported_in_standard_ones(tmp_path):
    outcome = Case.of('vfnet').deploy(tmp_path / 'work', '--fix', '--accept', 'clip_to_padded', images=FEW_IMAGES[:2])
    (cause,) = outcome.stage['causes']
    assert (outcome.report['verdict'], outcome.stage['error']) == ('fail', None)
    assert (cause['id'], cause['where']) == ('operator_unsupported', 'bbox_head.vfnet_reg_refine_dconv')
    assert (cause['can_fix'], cause['can_accept'], outcome.exit_code) == (True, False, 0)
    assert {node.domain for node in onnx.load(outcome.report['repair']['model_files'][0]).graph.node} == {''}


@pytest.mark.parametrize(
    ('kernel', 'stride', 'padding', 'dilation', 'groups', 'deform_groups'),
    [((3, 3), 1, 1, 1, 1, 1), ((3, 3), 2, 2, 2, 2, 4), ((1, 3), (2, 1), (0, 1), 1, 4, 2)],
)
def test_deformable_convolution_equals_mmcvs(kernel, stride, padding, dilation, groups, deform_groups):
    from mmcv.ops import deform_conv2d

    torch.manual_seed(0)
    features, weight = torch.randn(2, 8, 9, 13), torch.randn(4, 8 // groups, *kernel)
    size = torch.conv2d(features, weight, None, stride, padding, dilation, groups).shape[2:]
    offsets = 3 * torch.randn(2, 2 * deform_groups * kernel[0] * kernel[1], *size)
    arguments = features, offsets, weight, stride, padding, dilation, groups, deform_groups
    np.testing.assert_allclose(deform_conv(*arguments), deform_conv2d(*arguments), atol=1e-4)


def test_a_panoptic_map_is_compared_segment_by_segment():
    from mmdet.structures import DetDataSample
    from mmengine.structures import PixelData

    from mmdeploy_parity.compare.comparator import Criteria
    from mmdeploy_parity.compare.matching import compare_image
    from mmdeploy_parity.models.instances import NmsWatcher, to_detections

    def segments(first_id, second_id, edge):
        ids = torch.full((1, 20, 30), 3)
        ids[:, :10, :edge], ids[:, :10, edge:] = first_id, second_id
        sample = DetDataSample(metainfo=dict(ori_shape=(20, 30)), pred_panoptic_seg=PixelData(sem_seg=ids))
        return to_detections(sample, NmsWatcher())

    def outcomes(other):
        return sorted(match.outcome for match in compare_image(segments(1001, 2001, 10), other, Criteria()).matches)

    assert outcomes(segments(2001, 1001, 10)) == ['matched'] * 3
    assert outcomes(segments(1001, 2001, 11)) == ['matched', 'shifted', 'shifted']
    assert outcomes(segments(1001, 2002, 10)) == ['matched', 'matched', 'relabelled']
