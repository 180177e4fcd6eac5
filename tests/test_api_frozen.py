"""``check_module`` on what a trace freezes: train mode, state, branches, loops, numbers and writes."""

import copy
import inspect
from collections import deque
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mmdeploy_parity.api import check_module
from mmdeploy_parity.errors import ConversionError, InputError
from mmdeploy_parity.models.module import HAS_DYNAMO


def pictures(*brightness, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand(1, 3, 8, 8, generator=generator) * gain for gain in brightness]


SAMPLES = pictures(1, 0.4, 0.9, 0.25)
UNSEEN = pictures(0.3, 0.7, 1.1, seed=1)
DUMMY = pictures(1.7, seed=2)[0]


class Net(nn.Module):
    def __init__(self, step):
        super().__init__()
        torch.manual_seed(0)
        self.step, self.head = step(), nn.Conv2d(3, 4, 1)
        self.eval()

    def forward(self, x):
        return self.head(self.step(x))


def check(folder, module, example=SAMPLES[0], samples=SAMPLES, *, exported=None, export=None, **options):
    file = folder / 'model.onnx'
    export = dict(dict(opset_version=13, input_names=['x'], **TRACING), **export or {})
    torch.onnx.export(exported or copy.deepcopy(module), (example,), file, **export)
    return check_module(module, samples, onnx_file=file, report_dir=folder / 'report', **options)


TRACING = dict(dynamo=False) if HAS_DYNAMO else {}


def proven(report):
    stage = report.stages[0]
    assert (stage.verdict, stage.unexplained) == ('fail', False)
    assert {cause.status for cause in stage.causes} == {'proven'}
    return {cause.id: cause.where for cause in stage.causes}


def marked_place(step):
    """The line of a step that ends in "# here"."""
    lines, first = inspect.getsourcelines(step)
    number = first + next(index for index, line in enumerate(lines) if line.endswith('# here\n'))
    return f'step (test_api_frozen.py:{number})'


def assert_faithful(report, module):
    assert (report.exit_code, report.repair.remaining) == (0, [])
    session = onnxruntime.InferenceSession(report.repair.model_files[0])
    for x in UNSEEN:
        np.testing.assert_allclose(session.run(None, {'x': x.numpy()})[0], module(x).detach(), atol=1e-5)


class Branch(nn.Module):
    def forward(self, x):
        if x.mean() < 0.3:  # here
            return x.sqrt()
        return x * 0.9


class BranchToAModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift = nn.Conv2d(3, 3, 1)

    def forward(self, x):
        level = x.mean().item()  # here
        if level < 0.3:
            x = self.lift(x)
        return x.tanh()


class WhileLoop(nn.Module):
    def forward(self, x):
        while x.max() > 0.1:  # here
            x = x * 0.7
        return x


class CountedLoop(nn.Module):
    def forward(self, x):
        for _ in range(int(x.mean() * 10)):  # here
            x = x.cos()
        return x


class LoopOverASelection(nn.Module):
    def forward(self, x):
        means = x.mean(dim=(0, 1, 2))
        for mean in means[means > 0.19]:  # here
            x = x + mean
        return x


class Number(nn.Module):
    def forward(self, x):
        return x / x.max().item()  # here


class DerivedNumber(nn.Module):
    def forward(self, x):
        return x * (1 / (float(x.std()) + 0.1))  # here


class ThroughNumpy(nn.Module):
    def forward(self, x):
        return x - float(np.percentile(x.detach().numpy(), 90))  # here


class WriteToAView(nn.Module):
    def forward(self, x):
        y = x * 2
        first, _ = y.split([1, 2], 1)
        first += 1  # here
        return y


class WriteToTheBase(nn.Module):
    def forward(self, x):
        y = torch.cat([x, x], 1)
        half = y[:, :3]
        y.mul_(3)  # here
        return half


class WriteToData(nn.Module):
    def forward(self, x):
        y = x * 2
        y.data[:, 0] = 0  # here
        return y


# The cause, and whether another way of exporting repairs it.
FROZEN = {
    Branch: ('traced_branch', True),
    BranchToAModule: ('traced_branch', True),
    WhileLoop: ('traced_loop', True),
    CountedLoop: ('traced_loop', False),  # torch scripts it into a file that does not load.
    LoopOverASelection: ('traced_loop', True),
    Number: ('traced_value_constant', True),
    DerivedNumber: ('traced_value_constant', True),
    ThroughNumpy: ('traced_value_constant', HAS_DYNAMO),
    WriteToAView: ('inplace_write_lost', True),
    WriteToTheBase: ('inplace_write_lost', True),
    WriteToData: ('inplace_write_lost', True),
}


@pytest.mark.parametrize(
    'example',
    [pytest.param(SAMPLES[0], marks=[pytest.mark.slow, pytest.mark.thorough]), DUMMY],
    ids=['a sample', 'another example'],
)
@pytest.mark.parametrize('step', FROZEN)
def test_what_is_frozen_is_proven_at_its_line_and_repaired_where_an_export_can(step, example, tmp_path):
    (cause, is_repaired), module = FROZEN[step], Net(step)
    report = check(tmp_path, module, example, fix=True)
    assert proven(report) == {cause: marked_place(step)}
    assert report.stages[0].causes[0].can_fix == is_repaired
    if is_repaired:
        assert report.repair.applied == [cause]
        assert_faithful(report, module)
    else:
        assert (report.exit_code, report.repair.remaining, report.repair.model_files) == (1, [cause], [])


def test_a_write_through_a_plain_index_is_seen_and_torch_is_left_as_it_was(tmp_path):
    def forward(x):
        y = x * 2
        y.view(3, 8, 8)[0] = x[0, 1]
        return y

    module = Net(nn.Identity)
    module.step.forward = forward
    assert list(proven(check(tmp_path, module))) == ['inplace_write_lost']
    assert torch.tensor([torch.tensor(1.0), torch.tensor(2.0)]).tolist() == [1, 2]


def test_a_branch_that_guards_against_nan(tmp_path):
    def forward(x):
        bright = x[x > 0.5]
        return x if len(bright) == 0 else x * bright.mean()

    module = Net(nn.Identity)
    module.step.forward = forward
    assert list(proven(check(tmp_path, module))) == ['traced_branch']


def test_an_argument_that_the_trace_has_frozen_and_dropped(tmp_path):
    class Pool(nn.Module):
        def forward(self, steps, length):
            return steps[:, : length.item()].mean(1)

    samples = [(torch.randn(1, 6, 4), torch.tensor(length)) for length in (3, 5, 2)]
    torch.onnx.export(Pool(), samples[0], tmp_path / 'a.onnx', opset_version=13, **TRACING)
    report = check_module(Pool(), samples, onnx_file=tmp_path / 'a.onnx', report_dir=tmp_path / 'r')
    assert list(proven(report)) == ['traced_value_constant']


def test_our_own_export_is_repaired_too(tmp_path):
    report = check_module(Net(Branch), SAMPLES, report_dir=tmp_path, fix=True)
    assert list(proven(report)) == ['traced_branch']
    assert_faithful(report, Net(Branch))


def test_a_branch_that_no_sample_tells_is_named_as_not_checked(tmp_path):
    stage = check(tmp_path, Net(Branch), samples=pictures(1, 0.9)).stages[0]
    assert stage.verdict == 'pass'
    assert any(marked_place(Branch)[6:-1] in sentence for sentence in stage.not_checked)


def test_an_accepted_branch_joins_the_reference(tmp_path):
    stage = check(tmp_path, Net(Branch), accept=['traced_branch'], max_accepted_loss=1).stages[0]
    assert (stage.verdict, [cause.status for cause in stage.causes]) == ('pass', ['accepted'])


def test_several_freezes_are_each_proven(tmp_path):
    module = Net(lambda: nn.Sequential(Branch(), WriteToAView(), Number()))
    report = check(tmp_path, module, fix=True)
    assert set(proven(report)) == {'traced_branch', 'inplace_write_lost', 'traced_value_constant'}


def test_a_branch_and_a_frozen_size_are_both_proven(tmp_path):
    module = nn.Sequential(Net(Branch), Net(nn.Identity).step)
    module[1].forward = lambda x: x * float(x.shape[2])
    samples, export = [*SAMPLES, torch.rand(1, 3, 12, 8), SAMPLES[0]], dict(dynamic_axes=dict(x={2: 'height'}))
    report = check(tmp_path, module, samples=samples, export=export)
    assert set(proven(report)) == {'traced_branch', 'traced_shape_constant'}


def test_a_branch_and_other_weights_are_both_proven(tmp_path):
    module, older = Net(BranchToAModule), Net(BranchToAModule)
    older.head.weight.data *= 1.1
    report = check(tmp_path, module, exported=older, fix=True)
    assert proven(report) == {'traced_branch': marked_place(BranchToAModule), 'checkpoint_mismatch': 'head'}
    assert_faithful(report, module)


@pytest.mark.parametrize('step', [Branch, WhileLoop, WriteToAView])
def test_other_weights_are_not_taken_for_a_freeze_that_does_no_harm(step, tmp_path):
    module, older = Net(step), Net(step)
    older.head.weight.data *= 1.5
    if step is WriteToAView:
        module.step.forward = older.step.forward = lambda x: (x * 2)[:, :3].relu_()
    report = check(tmp_path, module, exported=older, samples=pictures(1, 0.99))
    assert proven(report) == {'checkpoint_mismatch': 'head'}


def test_a_write_that_is_newer_than_the_file_is_not_blamed_on_the_exporter(tmp_path):
    class Kept(nn.Module):
        def forward(self, x):
            y = x * 2
            y[:, 0].mul_(3)
            return y

    older = Net(Kept)
    older.step.forward = lambda x: x * 2
    report = check(tmp_path, Net(Kept), exported=older, fix=True)
    assert (report.stages[0].causes, report.exit_code) == ([], 0)


def test_a_number_that_is_no_data_is_not_a_frozen_value(tmp_path):
    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.tensor(2.0)

        def forward(self, x):
            return x * self.gain.item()

    older = Net(Gain)
    older.step.gain = torch.tensor(3.0)
    assert check(tmp_path, Net(Gain), exported=older).stages[0].causes == []


class Smoothed(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer('mean', torch.zeros(1, 3, 1, 1))
        self.bias = nn.Parameter(torch.ones(1, 3, 1, 1))

    def forward(self, x):
        y = x - self.mean + self.bias
        self.mean = 0.5 * self.mean + 0.5 * x.mean(dim=(2, 3), keepdim=True)  # here
        return y


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.last = 0, None

    def forward(self, x):
        self.calls += 1  # here
        self.last = x
        return x * self.calls


class Window(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = SimpleNamespace(frames=deque([torch.zeros(1, 3, 8, 8)], maxlen=1))

    def forward(self, x):
        y = x - self.memory.frames[0]  # here
        self.memory.frames.append(x.detach().clone())
        return y


@pytest.mark.parametrize('is_advanced', [False, True], ids=['a copy was exported', 'the export has advanced it'])
@pytest.mark.parametrize(('step', 'attribute'), [(Smoothed, 'mean'), (Counting, 'calls'), (Window, 'memory')])
def test_state_is_proven_and_left_as_it_was(step, attribute, is_advanced, tmp_path):
    module, twin = Net(step), Net(step)
    if is_advanced:
        twin(DUMMY)
    report = check(tmp_path, module, DUMMY, exported=module if is_advanced else None, fix=True)
    assert proven(report) == {'traced_state_constant': marked_place(step).replace('step', f'step.{attribute}')}
    assert (report.exit_code, report.repair.remaining) == (1, ['traced_state_constant'])
    assert torch.equal(module(SAMPLES[1]), twin(SAMPLES[1]))


def test_state_does_not_pass_on_one_sample(tmp_path):
    report = check_module(Net(Smoothed), SAMPLES[:1], report_dir=tmp_path)
    assert list(proven(report)) == ['traced_state_constant']


def test_a_cache_is_no_state(tmp_path):
    class Grid(nn.Module):
        def forward(self, x):
            if not hasattr(self, 'grid'):
                self.grid = torch.arange(8.0)
            return x + self.grid

    module = Net(Grid)
    stage = check_module(module, SAMPLES, report_dir=tmp_path).stages[0]
    assert (stage.verdict, stage.probes, hasattr(module.step, 'grid')) == ('pass', [], False)


def test_weights_that_a_call_or_eval_changes_are_put_back(tmp_path):
    class Merging(nn.Conv2d):
        def train(self, mode=True):
            self.weight.data += 0 if mode else 1
            return super().train(mode)

    module = Merging(3, 3, 1)
    weight, before = module.weight, module.weight.detach().clone()
    check_module(module, SAMPLES, report_dir=tmp_path)
    assert module.training and module.weight is weight and torch.equal(weight, before)


def test_a_random_module_is_named_and_nothing_is_proven(tmp_path):
    module = Net(nn.Identity)
    module.step.forward = F.dropout
    stage = check_module(module, SAMPLES, report_dir=tmp_path).stages[0]
    assert (stage.verdict, stage.causes) == ('fail', [])
    assert any('F.dropout' in note for note in stage.notes)


def test_lazy_layers_are_refused(tmp_path):
    with pytest.raises(InputError, match='lazy'):
        check_module(nn.LazyConv2d(2, 1), SAMPLES, report_dir=tmp_path)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm2d(3), nn.Dropout()

    def forward(self, x):
        return self.drop(self.norm(x))  # here


class RawInTraining(nn.Module):
    def forward(self, x):
        return x if self.training else x.sigmoid()  # here


class DropPath(nn.Module):
    def forward(self, x):
        return x * (torch.rand_like(x) > 0.5) if self.training else x  # here


IN_TRAINING = dict(training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False)


@pytest.mark.parametrize('step', [Normed, RawInTraining, DropPath])
def test_train_mode_is_proven_and_repaired(step, tmp_path):
    module = Net(step).train()
    report = check(tmp_path, module, export=IN_TRAINING, fix=True)
    assert {cause: where.replace('.norm', '') for cause, where in proven(report).items()} == {
        'exported_in_train_mode': marked_place(step)
    }
    assert all(part.training for part in module.modules())
    assert_faithful(report, module.eval())


def test_train_mode_and_other_weights_are_both_proven(tmp_path):
    older = Net(Normed)
    older.head.weight.data *= 1.1
    report = check(tmp_path, Net(Normed), exported=older, export=IN_TRAINING)
    assert set(proven(report)) == {'exported_in_train_mode', 'checkpoint_mismatch'}


def test_a_repair_whose_export_crashes_takes_a_higher_opset(tmp_path):
    module, older = Net(nn.Identity), Net(nn.Identity)
    module.step.forward = torch.tril
    report = check(tmp_path, module, exported=older, export=dict(opset_version=11), fix=True)
    assert_faithful(report, module)
    assert onnx.load(report.repair.model_files[0]).opset_import[0].version > 13


def test_so_does_a_first_export_that_crashes(tmp_path):
    module = Net(nn.Identity)
    module.step.forward = lambda x: F.fold(x.reshape(1, 12, 16), (8, 8), 2, stride=2)
    with pytest.raises(ConversionError, match='opset'):
        check_module(module, SAMPLES, report_dir=tmp_path)
    report = check_module(module, SAMPLES, report_dir=tmp_path, fix=True)
    assert (report.verdict, [change.after for change in report.repair.changes]) == ('inconclusive', ['18'])
    assert_faithful(report, module)
