import subprocess
import sys

import pytest
import torch
from torch import nn

from examples.similarity import convolution, pictures
from mmdeploy_parity.api import check_module
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.graph.names import module_path
from tests.tensor_cases import Net, chain, export, images, op, plain, seeded, without_packages
from tests.zoo import ROOT, Outcome

SAMPLES = pictures(2)


def causes(stage):
    return [(cause.id, cause.status, cause.where) for cause in stage.causes]


@pytest.mark.slow
def test_pytorch_onnx_and_rknn_in_one_run_without_openmmlab(tmp_path):
    program = without_packages() + (
        'import torch\n'
        'from examples.similarity import Similarity, pairs\n'
        'from mmdeploy_parity.api import check_module\n'
        'torch.manual_seed(0)\n'
        "rknn = dict(config=dict(target_platform='rk3588'))\n"
        'sys.exit(check_module(Similarity(12), pairs(2), rknn=rknn, report_dir=sys.argv[1]).exit_code)'
    )
    outcome = Outcome(subprocess.run([sys.executable, '-c', program, tmp_path], cwd=ROOT).returncode, tmp_path)
    assert (outcome.exit_code, [stage['verdict'] for stage in outcome.report['stages']]) == (1, ['pass', 'fail'])
    assert outcome.causes() == {'fp16_overflow'}
    assert outcome.stage['causes'][0]['where'].startswith('stage3.0 ')


def test_a_module_is_left_as_it_was_and_may_return_a_dict(tmp_path):
    module = Net(lambda net, x, unused: dict(a=net.norm(x.mul_(2)), b=[x + 1]), norm=nn.BatchNorm2d(3))
    sample = torch.ones(1, 3, 4, 4)
    report = check_module(module, [(sample, sample)], report_dir=tmp_path)
    assert (report.verdict, len(report.stages[0].summary.outputs)) == ('pass', 2)
    assert module.norm.training
    assert module.norm.num_batches_tracked == 0
    assert (sample == 1).all()


@pytest.mark.parametrize('after', [{}, dict(head=convolution(8, 4))])
def test_a_wrong_operator_in_the_users_file_is_named_by_its_module(after, tmp_path):
    def upsampling(align):
        return seeded(lambda: chain(up=nn.Upsample(scale_factor=2, mode='bilinear', align_corners=align), **after))

    options = dict(onnx_file=export(upsampling(False), images()[0], tmp_path / 'a.onnx'), report_dir=tmp_path / 'r')
    stage = check_module(upsampling(True), SAMPLES, **options).stages[0]
    assert (stage.verdict, causes(stage), stage.unexplained) == ('fail', [('operator_mismatch', 'proven', 'up')], False)
    assert check_module(upsampling(True), SAMPLES, accept=['operator_mismatch'], **options).verdict == 'pass'


def test_other_weights(tmp_path):
    module = seeded(plain)
    file = export(module, images()[0], tmp_path / 'a.onnx')
    module.head.weight.data *= 1.5
    stage = check_module(module, SAMPLES, onnx_file=file, report_dir=tmp_path / 'r').stages[0]
    assert causes(stage) == [('checkpoint_mismatch', 'proven', 'head')]


def test_outputs_in_another_order(tmp_path):
    file = export(op(lambda x: (x.cos(), x.sin())), images()[0], tmp_path / 'a.onnx')
    report = check_module(op(lambda x: (x.sin(), x.cos())), SAMPLES, onnx_file=file, report_dir=tmp_path / 'r')
    assert [cause[:2] for cause in causes(report.stages[0])] == [('output_order', 'proven')]


@pytest.mark.parametrize(
    ('samples', 'options', 'advice'),
    [
        ([], {}, 'list of samples'),
        ([('image.jpg',)], {}, 'not str'),
        (['image.jpg'], {}, 'size='),
        ([torch.zeros(1, 5, 8, 8)], {}, 'cannot run on sample 0'),
        ([torch.zeros(1, 3, 8, 8), torch.zeros(1, 3, 4, 4)], {}, 'dynamic axes'),
        (SAMPLES, dict(bundle='bundle'), 'as rknn'),
        (SAMPLES, dict(accept=['input_layuot']), 'input_layout'),
    ],
)
def test_bad_arguments(samples, options, advice, tmp_path):
    with pytest.raises(InputError, match=advice):
        check_module(plain(), samples, report_dir=tmp_path, **options)


@pytest.mark.parametrize(
    ('node', 'path'),
    [
        ('/layer1/layer1.0/conv1/Conv', 'layer1.0.conv1'),
        ('/stages.3/stages.3.0_1/Pow', 'stages.3.0'),
        ('/head/act_1/Relu', 'head.act'),
        ('/head/conv_1/Conv', 'head.conv_1'),
        ('/Concat', ''),
        ('Conv_12', ''),
    ],
)
def test_module_paths(node, path):
    assert module_path(node, {'head.act', 'head.conv', 'head.conv_1'}) == path
