"""Faults that no catalogue lists are placed, and are not blamed on a rewriter's known cause."""

import numpy as np
import onnx
import pytest
import torch
from mmdeploy.core import FUNCTION_REWRITER
from mmdet.models import YOLOXPAFPN
from mmdet.registry import MODELS
from onnx import numpy_helper

from mmdeploy_parity.explain.search import BoxTrials
from tests.zoo import EXPORT_IMAGE, FEW_IMAGES, Case

pytestmark = pytest.mark.slow


@pytest.fixture
def exports(exported):
    """Gives a fresh copy of a zoo model's stock export."""
    return lambda model, deploy='ort_dynamic', name='end2end.onnx': onnx.load(exported(model, deploy).with_name(name))


def node_named(graph, name):
    return next(node for node in graph.graph.node if node.name == name)


def disturb_weights(graph, node_name):
    weight = next(tensor for tensor in graph.graph.initializer if tensor.name == node_named(graph, node_name).input[1])
    values = numpy_helper.to_array(weight)
    noise = np.random.default_rng(0).normal(1, 0.2, values.shape).astype(np.float32)
    weight.CopyFrom(numpy_helper.from_array(values * noise, weight.name))


def check(case, graph, folder, *flags):
    onnx.save(graph, folder / 'planted.onnx')
    return case.check([folder / 'planted.onnx'], folder / 'report', *flags, images=FEW_IMAGES)


def places(outcome, status='proven'):
    return {cause['id']: cause['where'] for cause in outcome.stage['causes'] if cause['status'] == status}


def step(outcome, name):
    return next(step for step in outcome.stage['ladder'] if step['step'] == name)


@pytest.mark.parametrize(
    ('model', 'node', 'module', 'stock_causes'),
    [
        ('yolox', '/backbone/stage2/stage2.0/conv/Conv', 'backbone.stage2.0.conv', set()),
        ('retinanet', '/bbox_head/cls_convs.0/conv/Conv', 'bbox_head.cls_convs.0.conv', {'clip_to_padded'}),
        ('faster_rcnn_hrnet', '/neck/fpn_convs.1/conv/Conv', 'neck.fpn_convs.1.conv', None),
        ('faster_rcnn_hrnet', '/bbox_head/shared_fcs.1/Gemm', 'roi_head.bbox_head.shared_fcs.1', None),
    ],
    ids=['folded batch norm', 'called five times', 'before the proposals', 'after the proposals'],
)
def test_changed_weights_are_traced_to_their_module(exports, tmp_path, model, node, module, stock_causes):
    if stock_causes is None:
        stock_causes = {'clip_to_padded', 'rpn_nms_across_levels', 'rpn_score_thr'}
    graph = exports(model)
    disturb_weights(graph, node)
    outcome = check(Case.of(model), graph, tmp_path)
    assert places(outcome)['checkpoint_mismatch'] == module
    assert set(places(outcome)) - stock_causes == {'checkpoint_mismatch'}
    assert not outcome.stage['unexplained']
    departing = [layer for layer in outcome.stage['layers'] if layer['departs']]
    assert {layer['module'] for layer in departing} == {module}
    assert departing[0]['node'] == node
    before = outcome.stage['layers'][: outcome.stage['layers'].index(departing[0])]
    assert max(layer['accumulated'] or 0 for layer in before) < 1e-4


@pytest.mark.parametrize(
    ('model', 'node', 'module'),
    [
        pytest.param('yolox', '/neck/upsample_1/Resize', 'neck.upsample', marks=pytest.mark.thorough),
        ('retinanet', '/neck/Resize', 'neck'),
    ],
)
def test_another_resize_mode_is_an_operator_mismatch(exports, tmp_path, model, node, module):
    graph = exports(model)
    next(attribute for attribute in node_named(graph, node).attribute if attribute.name == 'mode').s = b'linear'
    outcome = check(Case.of(model), graph, tmp_path)
    assert places(outcome)['operator_mismatch'] == module
    assert set(places(outcome)) <= {'operator_mismatch', 'clip_to_padded'}
    assert 'A fresh export computes it rightly.' in str(outcome.stage['causes'])
    assert node in step(outcome, 'exporter or runtime')['places'][0]
    assert not outcome.stage['unexplained']


def test_a_fault_that_only_tracing_finds_can_be_accepted(exports, tmp_path):
    graph = exports('yolox')
    disturb_weights(graph, '/backbone/stage2/stage2.0/conv/Conv')
    outcome = check(Case.of('yolox'), graph, tmp_path, '--accept', 'checkpoint_mismatch')
    assert (outcome.exit_code, outcome.causes('accepted')) == (0, {'checkpoint_mismatch'})


def test_swapped_model_outputs_are_proven(exports, tmp_path):
    graph = exports('yolox')
    for node in graph.graph.node:
        node.output[:] = [{'dets': 'labels', 'labels': 'dets'}.get(name, name) for name in node.output]
    graph.graph.output[0].name, graph.graph.output[1].name = 'labels', 'dets'
    outcome = check(Case.of('yolox'), graph, tmp_path)
    assert (outcome.exit_code, places(outcome)) == (1, {'output_order': 'bbox_head'})


def test_swapped_branches_inside_the_graph_are_placed_in_the_head_and_blame_no_operator(exports, tmp_path):
    graph = exports('yolox')
    first, second = (
        node_named(graph, f'/bbox_head/multi_level_{name}_convs.0/multi_level_{name}_convs.0.0/activate/Mul')
        for name in ('cls', 'reg')
    )
    swap = {first.output[0]: second.output[0], second.output[0]: first.output[0]}
    for node in graph.graph.node:
        node.input[:] = [swap.get(name, name) for name in node.input]
    outcome = check(Case.of('yolox'), graph, tmp_path)
    assert (outcome.stage['causes'], outcome.stage['unexplained']) == ([], True)
    assert step(outcome, 'exporter or runtime')['places'][0].startswith('bbox_head ')


def test_a_fault_in_post_processing_is_only_suspected(exports, tmp_path):
    graph = exports('yolox')
    next(node for node in graph.graph.node if node.op_type == 'Exp').op_type = 'Softplus'
    outcome = check(Case.of('yolox'), graph, tmp_path)
    assert (places(outcome), places(outcome, 'suspected')) == ({}, {'operator_mismatch': 'bbox_head'})
    assert outcome.stage['unexplained']


def shifted_decode(self, priors, predictions):
    return FUNCTION_REWRITER.get_context().origin_func(self, priors, predictions) + 3


def test_an_unknown_rewriter_is_named_and_the_gap_stays_unexplained(tmp_path):
    target = 'mmdet.models.dense_heads.yolox_head.YOLOXHead._bbox_decode'
    FUNCTION_REWRITER.register_rewriter(target)(shifted_decode)
    try:
        outcome = Case.of('yolox').deploy(tmp_path / 'work', images=FEW_IMAGES)
    finally:
        FUNCTION_REWRITER._registry.remove_record(shifted_decode)
    assert (outcome.exit_code, outcome.stage['causes'], outcome.stage['unexplained']) == (1, [], True)
    assert [step['step'] for step in outcome.stage['ladder'] if step['differs']] == ['rewritten functions']
    assert step(outcome, 'rewritten functions')['places'] == [f'{target} (rewritten by {__name__}.shifted_decode)']


@MODELS.register_module(force=True)
class BatchMeanNeck(YOLOXPAFPN):
    def forward(self, inputs):
        return super().forward([level.mean(0, keepdim=True).expand_as(level) for level in inputs])


def test_the_batch_probe_finds_crosstalk_that_single_images_hide(tmp_path):
    case = Case.of('yolox').changed(tmp_path, model={'model.neck.type': 'BatchMeanNeck'})
    outcome = case.deploy(tmp_path / 'work', images=FEW_IMAGES)
    assert outcome.stage['summary']['share'] == 1
    assert (outcome.exit_code, outcome.causes(), outcome.stage['unexplained']) == (1, {'batch_crosstalk'}, False)


@MODELS.register_module(force=True)
class WidthScaledNeck(MODELS.get('YOLOV3Neck')):
    def forward(self, features):
        return super().forward([level * (0.7 + int(features[0].shape[3]) / 80) for level in features])


@pytest.mark.parametrize(
    'images',
    [pytest.param(FEW_IMAGES, marks=pytest.mark.thorough), [EXPORT_IMAGE]],
    ids=['other sizes given', 'found by the probe'],
)
def test_a_traced_size_is_proven(tmp_path, images):
    case = Case.of('yolov3').changed(tmp_path, model={'model.neck.type': 'WidthScaledNeck'})
    outcome = case.deploy(tmp_path / 'work', images=images)
    assert outcome.exit_code == 1
    assert places(outcome).keys() == {'traced_shape_constant'}
    assert places(outcome)['traced_shape_constant'].startswith('neck')


def test_weights_missing_from_the_checkpoint_are_named(tmp_path):
    case = Case.of('yolox')
    content = torch.load(case.checkpoint)
    del content['state_dict']['neck.out_convs.0.conv.weight']
    case.checkpoint = tmp_path / 'partial.pth'
    torch.save(content, case.checkpoint)
    outcome = case.deploy(tmp_path / 'work', images=FEW_IMAGES)
    assert any('neck.out_convs.0.conv.weight' in notice for notice in outcome.report['notices'])
    # Each copy draws the weight at random, so whether the boxes differ is chance. Neither way is it a pass.
    status = {1: 'proven', 3: 'suspected'}[outcome.exit_code]
    assert outcome.causes(status) == {'checkpoint_mismatch'}


def test_an_error_while_explaining_keeps_the_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(BoxTrials, 'find', lambda *_: 1 / 0)
    outcome = Case.of('retinanet').deploy(tmp_path / 'work')
    assert (outcome.exit_code, outcome.stage['unexplained'], outcome.stage['error']) == (1, True, None)
    assert any('ZeroDivisionError' in note for note in outcome.stage['notes'])


@MODELS.register_module(force=True)
class WidthShiftedHead(MODELS.get('YOLOV3Head')):
    def predict_by_feat(self, pred_maps, **options):
        shift = int(pred_maps[0].shape[3])
        results = super().predict_by_feat(pred_maps, **options)
        if isinstance(results, tuple):
            return results[0] + results[0].new_tensor([shift, 0, shift, 0, 0]), results[1]
        for found, meta in zip(results, options['batch_img_metas']):
            found.bboxes[:, ::2] += shift / meta['scale_factor'][0]
        return results


@pytest.mark.thorough
def test_a_size_traced_into_post_processing_is_proven_by_exporting_again(tmp_path):
    case = Case.of('yolov3').changed(tmp_path, model={'model.bbox_head.type': 'WidthShiftedHead'})
    assert places(case.deploy(tmp_path / 'work', images=FEW_IMAGES)) == {'traced_shape_constant': 'bbox_head'}


@pytest.mark.thorough
def test_the_inexact_sigmoid_is_proven_and_is_not_taken_for_a_traced_size(tmp_path):
    case = Case.of('faster_rcnn_hrnet').changed(tmp_path, deploy={'codebase_config.post_processing.score_threshold': 0})
    outcome = case.deploy(tmp_path / 'work')
    known = {'clip_to_padded', 'min_bbox_size_ignored', 'roi_align_min_size', 'rpn_nms_across_levels'}
    assert (outcome.causes() - known, outcome.stage['unexplained']) == ({'sigmoid_tail'}, False)
