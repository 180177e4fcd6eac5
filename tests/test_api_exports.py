"""``check_module`` on exports that are wrong at other sizes, lack a module or need another opset, and on feeds."""

import onnx
import pytest
import torch
from torch import nn

from examples.similarity import convolution, pictures
from mmdeploy_parity.api import check_module
from mmdeploy_parity.errors import InputError
from tests.tensor_cases import chain, export, images, op, plain, seeded

SAMPLES = pictures(2)
FREE_SIZE = dict(dynamic_axes=dict(x={0: 'batch', 2: 'height', 3: 'width'}))


def causes(stage):
    return [(cause.id, cause.status, cause.where) for cause in stage.causes]


def check(module, folder, samples=SAMPLES, *, exported=None, **options):
    file = export(exported or module, images(seed=3)[0], folder / 'a.onnx', **FREE_SIZE)
    return check_module(module, samples, onnx_file=file, report_dir=folder / 'report', **options)


FROZEN = {
    'a factor': lambda x: x * float(x.shape[3]),
    'a reshape': lambda x: x.reshape(int(x.shape[0]), 8, -1).sigmoid() + torch.zeros(int(x.shape[2] * x.shape[3])),
    'a branch': lambda x: x.sigmoid() if x.shape[3] == 24 else x.tanh(),
}


@pytest.mark.parametrize('name', FROZEN)
@pytest.mark.parametrize('sizes', [[(32, 48)], [(32, 48), (32, 64)], [(32, 64), (32, 80)]], ids=str)
def test_a_frozen_size_is_proven_whatever_sizes_the_samples_have(name, sizes, tmp_path):
    module = seeded(lambda: chain(decode=op(FROZEN[name])))
    samples = [pictures(1, size=size)[0] for size in sizes]
    if name == 'a reshape' and (32, 48) not in sizes:
        samples += SAMPLES  # A file that runs on no sample at all is an error.
    stage = check(module, tmp_path, samples).stages[0]
    if name == 'a branch' and (32, 48) not in sizes:  # No size that is tried takes the traced side.
        assert (stage.verdict, causes(stage)) == ('fail', [('operator_mismatch', 'suspected', 'decode')])
        return
    assert (stage.verdict, stage.unexplained) == ('fail', False)
    assert causes(stage) == [('traced_shape_constant', 'proven', 'decode')]


def test_a_sound_dynamic_export_passes_its_probe(tmp_path):
    stage = check(seeded(plain), tmp_path).stages[0]
    assert (stage.verdict, [probe.verdict for probe in stage.probes]) == ('pass', ['pass'])


def test_sizes_that_the_module_itself_refuses_are_not_held_against_the_export(tmp_path):
    module = seeded(lambda: chain(flat=nn.Flatten(), head=nn.Linear(8 * 16 * 24, 2)))
    assert check(module, tmp_path).verdict == 'pass'


def test_a_frozen_value_is_no_frozen_size(tmp_path):
    module = seeded(lambda: chain(norm=op(lambda x: x / x.mean().item())))
    stage = check(module, tmp_path, [*SAMPLES, *pictures(1, size=(32, 64))]).stages[0]
    assert stage.verdict == 'fail'
    assert 'traced_shape_constant' not in [cause.id for cause in stage.causes]


def test_a_frozen_size_and_other_weights_are_both_proven(tmp_path):
    exported, module = (seeded(lambda: chain(head=convolution(8, 4), decode=op(FROZEN['a factor']))) for _ in range(2))
    module.head.weight.data *= 1.5
    stage = check(module, tmp_path, pictures(2, size=(32, 64)), exported=exported).stages[0]
    assert causes(stage) == [('checkpoint_mismatch', 'proven', 'head'), ('traced_shape_constant', 'proven', 'decode')]


@pytest.mark.parametrize(
    'layers',
    [
        dict(act=nn.Sigmoid()),
        dict(act=nn.Tanh(), head=nn.MaxPool2d(2)),
        dict(act=nn.Sequential(nn.Tanh(), nn.Softplus())),
    ],
    ids=['last', 'inner', 'two'],
)
def test_a_missing_module_is_proven_and_the_repair_keeps_a_numbered_output(layers, tmp_path):
    exported = seeded(lambda: chain(**{**layers, 'act': nn.Identity()}))
    report = check(seeded(lambda: chain(**layers)), tmp_path, exported=exported, fix=True)
    ((cause, status, where),) = causes(report.stages[0])
    assert (cause, status, where.startswith('act'), report.exit_code) == ('module_missing', 'proven', True, 0)
    before, after = (
        onnx.load(file).graph.output[0].name for file in (tmp_path / 'a.onnx', report.repair.model_files[0])
    )
    assert before.isdigit() and before == after


def test_a_repair_raises_the_opset_no_further_than_it_must(tmp_path):
    module = seeded(lambda: chain(up=nn.Upsample(scale_factor=2, mode='bilinear')))
    torch.onnx.export(module, torch.from_numpy(SAMPLES[0]), tmp_path / 'a.onnx', opset_version=10)
    repair = check_module(module, SAMPLES, onnx_file=tmp_path / 'a.onnx', fix=True, report_dir=tmp_path / 'r').repair
    assert (repair.verdict, repair.applied) == ('pass', ['operator_mismatch'])
    assert onnx.load(repair.model_files[0]).opset_import[0].version == 11


def test_what_a_program_feeds_to_onnx_runtime(tmp_path):
    def run(feed, **options):
        fed = [feed(sample) for sample in SAMPLES]
        return check_module(seeded(plain), SAMPLES, fed=fed, report_dir=tmp_path, **options)

    assert [(stage.verdict, stage.causes) for stage in run(lambda x: x).stages] == [('pass', [])] * 2
    export_stage, call = run(lambda x: x[:, ::-1] * 255).stages
    assert (export_stage.verdict, call.verdict, call.unexplained) == ('pass', 'fail', False)
    assert causes(call) == [('input_not_normalized', 'proven', 'input_0'), ('input_channel_order', 'proven', 'input_0')]
    accepted = run(lambda x: x[:, ::-1], accept=['input_channel_order']).stages[1]
    assert (accepted.verdict, accepted.unexplained, accepted.accepted_loss > 0.5) == ('fail', False, True)
    with pytest.raises(InputError, match='passes to ONNX Runtime'):
        run(lambda x: x.transpose(0, 2, 3, 1))
