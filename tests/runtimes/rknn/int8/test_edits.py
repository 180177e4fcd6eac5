"""The graph edits leave fp32 as it is, and the choice among builds follows their cost."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from mmdeploy_parity.compare.comparator import Judgement
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.graph.parts import FixedGraph
from mmdeploy_parity.results.tensors import TensorSummary
from mmdeploy_parity.runtimes.rknn.edited import replace_with_edited
from mmdeploy_parity.runtimes.rknn.repair.edits import EditedBuild
from mmdeploy_parity.runtimes.rknn.repair.int8.choice import choose
from mmdeploy_parity.runtimes.rknn.repair.int8.clipping import offer_ranges
from mmdeploy_parity.runtimes.rknn.repair.int8.draft import Draft
from mmdeploy_parity.runtimes.rknn.repair.int8.emulated import tune
from mmdeploy_parity.runtimes.rknn.repair.int8.equalise import Gate
from mmdeploy_parity.runtimes.rknn.repair.int8.focus import fold_focus
from mmdeploy_parity.runtimes.rknn.repair.int8.trials import Candidate, Trial
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.hybrid import PlanEdits, edit_plan
from mmdeploy_parity.runtimes.rknn.toolkit.pools import chain_pools, oversized_pools
from tests import uneven
from tests.repair.graph.models import build_of, export, fp32, pictures, relative_l2
from tests.tensor_cases import op
from tests.uneven import conv

*CALIBRATION, UNSEEN = pictures(7)
ROWS = [[sample['x']] for sample in CALIBRATION]


def draft_of(make, folder):
    model = export(make, UNSEEN, opset=14)
    return Draft.of(EditedBuild(build_of(model, folder, CALIBRATION)), model, ROWS, folder)


def distance(model, other):
    return relative_l2(fp32(model, UNSEEN)[0], fp32(other, UNSEEN)[0])


FORMS = {
    'silu': {},
    'relu': dict(activation=nn.ReLU),
    'hard swish': dict(activation=nn.Hardswish),
    'spelt-out hard swish': dict(activation=lambda: uneven.SPELT_OUT),
    'mish': dict(activation=nn.Mish),
    'squeeze and excite': dict(between=uneven.squeeze_excite),
    'residual': dict(between=uneven.residual),
    'split': dict(between=uneven.split_and_joined),
    'batch norm': dict(between=uneven.normalised),
}


@pytest.mark.parametrize('form', FORMS)
def test_equalising_keeps_fp32_and_removes_most_of_the_int8_error(form, tmp_path):
    draft = draft_of(lambda: uneven.uneven(**FORMS[form]), tmp_path)
    tuned, analysis = tune(draft, 'tensors', Progress())
    assert tuned.edited.has_new_graph
    assert distance(draft.model, tuned.model) < 1e-5
    (found,) = analysis.emulation.engine(analysis.ranking.ranges)([UNSEEN['x']])
    assert relative_l2(fp32(draft.model, UNSEEN)[0], found) < 0.1


def test_channels_that_another_operator_reads_are_not_scaled(tmp_path):
    draft = draft_of(lambda: uneven.uneven(between=lambda: op(lambda x: x.abs().sqrt() ** 2)), tmp_path)
    stem = next(node for node in draft.model.graph.node if node.op_type == 'Conv')
    assert stem in tune(draft, 'tensors', Progress())[0].model.graph.node


def test_an_edit_that_changes_the_outputs_is_not_taken(tmp_path):
    draft = draft_of(uneven.uneven, tmp_path)
    other = export(uneven.uneven, UNSEEN, opset=14, seed=1)
    assert draft.with_graph(other, ['Other weights.']) is draft


def test_an_edited_graph_replaces_only_the_export_that_it_was_made_from(tmp_path):
    edited = tune(draft_of(uneven.uneven, tmp_path), 'tensors', Progress())[0].edited.build.onnx_file
    replace_with_edited(tmp_path / 'model.onnx', edited)
    assert (tmp_path / 'model.onnx').read_bytes() == edited.read_bytes()
    retrained = build_of(export(uneven.uneven, UNSEEN, opset=14, seed=1), tmp_path).onnx_file
    with pytest.raises(InputError, match='another checkpoint'):
        replace_with_edited(retrained, edited)


def by_reshaping(x):
    return x.reshape(1, 3, 12, 2, 16, 2).permute(0, 5, 3, 1, 2, 4).reshape(1, 12, 12, 16)


def quarters(x):
    return torch.cat([x[..., :12, :16], x[..., 12:, :16], x[..., :12, 16:], x[..., 12:, 16:]], 1)


@pytest.mark.parametrize(('moving', 'is_focus'), [(uneven.focus, True), (by_reshaping, True), (quarters, False)])
def test_focus_is_known_by_what_it_does(moving, is_focus):
    model = export(lambda: nn.Sequential(op(moving), conv(12, 8, 3, stride=2)), UNSEEN)
    folded, changes = fold_focus(model, FixedGraph(model, ROWS[0]))
    assert (bool(changes), [node.op_type for node in folded.graph.node] == ['Conv']) == (is_focus, is_focus)
    assert distance(model, folded) < 1e-5


@pytest.mark.parametrize(
    ('window', 'stride', 'size', 'is_wrong'),
    [
        (13, 1, (10, 10), True),
        (13, 1, (10, 20), True),
        (5, 2, (4, 4), True),
        (13, 1, (13, 13), False),
        (5, 1, (3, 3), False),
    ],
)
def test_a_pool_that_is_larger_than_its_map_becomes_a_row_of_small_ones(window, stride, size, is_wrong):
    model = export(lambda: uneven.spp(window, stride, size), UNSEEN)
    chained, changes = chain_pools(model)
    assert (len(changes), oversized_pools(chained)) == (is_wrong, [])
    assert distance(model, chained) == 0


def test_a_range_reaches_the_toolkits_copies_of_a_tensor_and_no_other_values():
    spans = {'a': 9, 'a_mp': 9, 'a_conv': 4, 'ab': 9, 7: 2}
    plan = dict(
        custom_quantize_layers=None, quantize_parameters={key: dict(min=[0], max=[high]) for key, high in spans.items()}
    )
    edit_plan(plan, RknnBuild(onnx_file='m.onnx', config={}, tensor_ranges={'a': (0, 5), '7': (0, 1), 'fused': (0, 1)}))
    assert [entry['max'][0] for entry in plan['quantize_parameters'].values()] == [5, 5, 4, 9, 1]


def trial(name, verdict, share, traffic, gap=0.5):
    build = RknnBuild(
        onnx_file='m.onnx', config={}, build=dict(do_quantization=name != 'fp16'), host_tail=name == 'cut'
    )
    judgement = Judgement(verdict, 'Give 20 more.', TensorSummary(), gap, lacks_only_samples=verdict == 'inconclusive')
    return Trial(Candidate(name, EditedBuild(build), share), judgement, Path(), PlanEdits(), traffic)


@pytest.mark.parametrize(
    ('others', 'chosen', 'reason'),
    [
        ([('int8', 'pass', 0, 100)], 'int8', 'cheapest'),
        ([('cut', 'pass', 0, 50), ('tail', 'pass', 0, 70)], 'tail', 'cheapest'),
        ([('int8', 'fail', 0, 50), ('mixed', 'pass', 0.2, 80)], 'mixed', 'cheapest'),
        ([('mixed', 'pass', 0.94, 99)], 'fp16', 'as cheap'),
        ([('mixed', 'pass', 0.5, 110)], 'fp16', 'as cheap'),
        ([('int8', 'inconclusive', 0, 50)], 'fp16', 'Give 20 more.'),
    ],
)
def test_the_cheapest_pass_with_the_same_outputs_is_chosen(others, chosen, reason):
    trials = [trial('fp16', 'pass', 1, 100), *(trial(*row) for row in others)]
    choice = choose(trials)
    assert (choice.chosen.candidate.name, reason in choice.reason, trials[0] in choice.trials) == (chosen, True, True)


def test_without_a_pass_the_nearest_build_is_chosen_and_said_to_be_no_pass():
    choice = choose([trial('int8', 'fail', 0, 50, gap=3), trial('fp16', 'fail', 1, 100, gap=np.inf)])
    assert (choice.chosen.candidate.name, choice.reason.startswith('No build passes')) == ('int8', True)


def test_an_undecided_fp16_build_is_chosen_over_a_costlier_undecided_one():
    trials = [trial('fp16', 'inconclusive', 1, 100, gap=2), trial('mixed', 'inconclusive', 0.55, 130, gap=0.6)]
    trials[0] = replace(trials[0], judgement=replace(trials[0].judgement, leans_to_fail=True))
    assert choose(trials).chosen.candidate.name == 'fp16'


def test_no_range_opens_a_scaled_channel_that_its_gate_shuts(tmp_path):
    draft = draft_of(lambda: uneven.uneven(nn.Hardswish), tmp_path)
    (name,) = draft.layers.activations
    offers = offer_ranges(draft.layers, [name], {name: Gate([], -150.0)}, {}, {name: (-900.0, 5.0)}, [])
    assert {low for low, _ in offers[name]} == {-150}
