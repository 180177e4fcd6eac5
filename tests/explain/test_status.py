"""What "proven" means, and that an innocent operator is never proven wrong."""

import ast
import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mmdeploy_parity.api import check_module
from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.explain.status import BEYOND_ROUNDING, Contrast, decide_status
from mmdeploy_parity.results.tensors import TensorSummary
from tests.tensor_cases import Net, chain, op, seeded
from tests.test_portability import SOURCES

PICTURES = [torch.rand(1, 3, 16, 24, generator=torch.Generator().manual_seed(0)) * gain for gain in (1, 0.2, 0.6)]


def gap(size):
    """Return a judgement whose gap is in multiples of the limit."""
    return Judgement('pass' if size <= 1 else 'fail', '', TensorSummary(), size)


@pytest.mark.parametrize(
    ('with_cause', 'without_cause', 'margin', 'status'),
    [
        (1.01, 0.99, 1, 'proven'),
        (1.01, 0.99, BEYOND_ROUNDING, 'suspected'),
        (2.5, 0.9, BEYOND_ROUNDING, 'proven'),
        (8, 4, 1, 'suspected'),
        (13, 4, 1, 'proven'),
        (math.inf, math.inf, 1, 'suspected'),
        (5, math.nan, 1, 'suspected'),
        (0.5, 2, 1, 'suspected'),
    ],
)
def test_a_cause_is_proven_by_a_clear_difference_between_two_runs(with_cause, without_cause, margin, status):
    contrast = Contrast('', gap(with_cause), gap(without_cause), margin)
    assert decide_status('x', contrast) == status
    assert decide_status('x', contrast, accept=['x']) == {'proven': 'accepted'}.get(status, status)
    assert decide_status('x', contrast, rivals=['y'], accept=['x']) == 'suspected'


def test_only_one_function_gives_the_status_proven():
    def is_compared(tree):
        tests = (node for node in ast.walk(tree) if isinstance(node, (ast.Compare, ast.Set, ast.Subscript)))
        reads = (node for node in ast.walk(tree) if getattr(getattr(node, 'func', 0), 'attr', '') == 'causes_with')
        return {inner for node in (*tests, *reads) for inner in ast.walk(node)}

    def writes(tree):
        read = is_compared(tree)
        return any(getattr(node, 'value', None) == 'proven' and node not in read for node in ast.walk(tree))

    assert {name for name, tree in SOURCES.items() if writes(tree)} == {'mmdeploy_parity/explain/status.py'}


def check(folder, module, exported=None, samples=PICTURES, opset=13, **options):
    file = folder / 'model.onnx'
    torch.onnx.export(copy.deepcopy(exported or module).eval(), samples[0], file, opset_version=opset)
    return check_module(module, samples, onnx_file=file, report_dir=folder / 'report', **options)


def keeps_state():
    def forward(net, x):
        steps, hidden = net.gru(x.flatten(2).transpose(1, 2)[:, :2], net.hidden)
        net.hidden = hidden.detach()
        return steps

    net = Net(forward, gru=nn.GRU(3, 4, batch_first=True))
    net.hidden = torch.zeros(1, 1, 4)
    return net


def writes_in_place(x):
    y = x * 2
    y.data[:, 0] = 0
    return torch.cat([y, x], 1)


def around(function):
    return lambda: Net(lambda net, x: net.head(net.step(x)), step=op(function), head=nn.Tanh())


INNOCENT = {
    'state between calls': (keeps_state, 'traced_state_constant'),
    'a branch to another operator': (around(lambda x: x.sqrt() if x.mean() < 0.4 else x * 0.9), 'traced_branch'),
    'a branch to a negation': (around(lambda x: x.abs() if x.mean() < 0.4 else -x), 'traced_branch'),
    'a branch to another attribute': (
        around(lambda x: F.leaky_relu(-x, 0.1 if x.mean() < 0.4 else 0.5)),
        'traced_branch',
    ),
    'a frozen number': (around(lambda x: x / x.mean().item()), 'traced_value_constant'),
    'a frozen order': (around(lambda x: torch.cat([x, -x] if x.mean() < 0.4 else [-x, x], 1)), 'traced_branch'),
    'a lost write': (around(writes_in_place), 'inplace_write_lost'),
}


@pytest.mark.parametrize('name', INNOCENT)
def test_an_innocent_operator_is_not_blamed(name, tmp_path):
    make, frozen = INNOCENT[name]
    stage = check(tmp_path, seeded(make)).stages[0]
    assert (stage.verdict, stage.unexplained) == ('fail', False)
    assert [(cause.id, cause.status) for cause in stage.causes] == [(frozen, 'proven')]


def test_an_older_constant_blames_no_operator_and_a_fresh_export_repairs_it(tmp_path):
    def scaled(factor):
        return seeded(lambda: chain(gain_step=op(lambda x: x * factor)))

    report = check(tmp_path, scaled(3), scaled(2), fix=True)
    assert (report.stages[0].causes, report.stages[0].unexplained, report.exit_code) == ([], True, 0)


@pytest.mark.parametrize('wrap', [nn.LeakyReLU, lambda slope: op(lambda x: F.leaky_relu(x, slope) + 1)])
def test_a_stale_file_is_not_blamed_on_the_tools(wrap, tmp_path):
    def sloped(slope):
        return seeded(lambda: chain(shift=op(lambda x: x - 0.5), act=wrap(slope)))

    (cause,) = check(tmp_path, sloped(0.1), sloped(0.3)).stages[0].causes
    assert (cause.id, cause.status, cause.where) == ('operator_mismatch', 'proven', 'act')
    assert cause.advice == 'Export the model as it is now.'


def test_a_faulty_tool_is(tmp_path):
    module = seeded(lambda: chain(up=nn.Upsample(scale_factor=2, mode='bilinear')))
    (cause,) = check(tmp_path, module, opset=10).stages[0].causes
    assert (cause.id, cause.status, 'maintainers' in cause.advice) == ('operator_mismatch', 'proven', True)
