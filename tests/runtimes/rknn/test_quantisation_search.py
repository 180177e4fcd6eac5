from contextlib import closing

import pytest
import torch
from torch import nn

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.runtimes.rknn.explain.case import BuildCase
from mmdeploy_parity.runtimes.rknn.explain.experiments import BuildExperiments
from mmdeploy_parity.runtimes.rknn.repair.search import search_quantisation
from mmdeploy_parity.runtimes.rknn.repair.suspects import rank_layers
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator
from tests.repair.graph.models import build_of, conv, export, fp32, pictures, relative_l2

pytestmark = pytest.mark.slow

# Red equals green, so that a filter's weights on the two can cancel.
SAMPLES = [dict(x=sample['x'][:, [0, 0, 2]]) for sample in pictures(8)]
CALIBRATION, SEARCHED, UNSEEN = SAMPLES[:4], SAMPLES[4:6], SAMPLES[6:]


def network(loud_layer=None, heavy_filter=False):
    """Six layers. A loud one has a channel 500 times the others; a heavy filter has huge weights that cancel."""
    layers = [conv(3, 8), *(conv(8, 8) for _ in range(5))]
    if loud_layer is not None:
        layers[loud_layer].weight.data[0] = 500 * layers[loud_layer].weight.data[0].abs()
        layers[loud_layer + 1].weight.data[:, 0] = 0
    if heavy_filter:
        layers[0].weight.data[0] = 0
        layers[0].weight.data[0, :, 1, 1] = torch.tensor([500, -500, 0])
    return nn.Sequential(*(part for layer in layers[:-1] for part in (layer, nn.ReLU())), layers[-1])


def make(folder, config=(), **faults):
    model = export(lambda: network(**faults), SAMPLES[0])
    build = build_of(model, folder, CALIBRATION)
    build.config.update(config)
    return model, build


def judge_of(model, samples=SEARCHED, tolerance=0.1):
    def judge(simulator):
        loss = max(relative_l2(fp32(model, sample)[0], simulator([sample['x']])[0]) for sample in samples)
        return loss <= tolerance, loss

    return judge


@pytest.fixture(scope='module')
def loud(worker, tmp_path_factory):
    folder = tmp_path_factory.mktemp('loud')
    model, build = make(folder, loud_layer=2)
    rknn, inputs = RknnModel(build), [[sample['x']] for sample in SEARCHED]
    case = BuildCase(rknn, Simulator(worker, build), inputs, list(map(rknn.right_feed, inputs)), judge=None)
    with closing(BuildExperiments(case, folder)) as experiments:
        assert rank_layers(experiments, Budget(builds=0)) == []
        return model, build, rank_layers(experiments, Budget())


def test_mixed_precision_repairs_a_sensitive_layer(loud, worker):
    model, build, layers = loud
    assert layers[0] == ['/4/Conv_output_0', '/5/Relu_output_0', '/6/Conv_output_0', '/7/Relu_output_0']
    budget = Budget()
    result = search_quantisation(build, judge_of(model), budget, layers=layers)

    assert not result.trials[0].passed
    assert result.best.passed
    assert result.build == build.model_copy(update=dict(fp16_tensors=layers[0]))
    assert result.best.fp16_layers == 4
    assert budget.builds_spent == len(result.trials)
    assert not result.cut_short
    assert not any('mmse' in change for trial in result.trials for change in trial.changes)
    assert judge_of(model, UNSEEN)(Simulator(worker, result.build))[0]


def test_idle_layers_return_to_int8(loud):
    model, build, layers = loud
    first, last = ['/0/Conv_output_0', '/1/Relu_output_0'], [model.graph.output[0].name]
    result = search_quantisation(build, judge_of(model), Budget(), layers=[first, last, layers[0]])
    assert result.best.passed
    assert result.build.fp16_tensors == layers[0]


def test_a_setting_is_preferred_to_leaving_int8(tmp_path):
    model, build = make(tmp_path, dict(quantized_method='layer'), heavy_filter=True)
    result = search_quantisation(build, judge_of(model), Budget(), layers=[['/5/Relu_output_0']])
    assert result.best.passed
    assert result.best.changes == ["quantized_method='channel'"]
    assert result.best.fp16_layers == 0
    assert build.config['quantized_method'] == 'layer'


def test_a_build_that_passes_is_left_alone(tmp_path):
    model, build = make(tmp_path)
    result = search_quantisation(build, judge_of(model), Budget())
    assert (result.build, result.best.changes, len(result.trials)) == (build, [], 1)


def test_searches_share_one_budget(loud):
    model, build, layers = loud
    budget = Budget(builds=2)
    result = search_quantisation(build, judge_of(model), budget, layers=layers)
    assert (len(result.trials), result.best.passed, result.cut_short) == (2, False, True)
    assert search_quantisation(build, judge_of(model), budget) is None


def test_a_build_is_stopped_when_the_seconds_run_out(loud):
    model, build, _ = loud
    result = search_quantisation(build, judge_of(model), Budget(seconds=1e-6))
    assert [trial.error for trial in result.trials] == ['Out of time.']
    assert (result.build, result.best.passed, result.cut_short) == (build, False, True)


def test_a_build_that_the_toolkit_refuses_costs_one_trial(tmp_path):
    model, build = make(tmp_path, dict(quantized_method='per_pixel'))
    result = search_quantisation(build, judge_of(model), Budget())
    assert 'The RKNN toolkit failed' in result.trials[0].error
    assert result.best.passed
    assert result.best.changes == ["quantized_method='channel'"]


def test_a_chip_without_fp16_stays_in_int8(loud):
    model, build, layers = loud
    build = build.model_copy(update=dict(config=dict(target_platform='rv1106')))
    result = search_quantisation(build, judge_of(model), Budget(), layers=layers)
    assert not result.cut_short
    assert not any('fp16' in change for trial in result.trials for change in trial.changes)
    assert result.trials[-1].changes == ["quantized_algorithm='mmse'"]


def test_unusable_arguments_are_refused(tmp_path):
    with pytest.raises(InputError, match='0 or more'):
        Budget(builds=-1)
    model = export(network, SAMPLES[0])
    with pytest.raises(InputError, match='no quantisation'):
        search_quantisation(build_of(model, tmp_path), judge_of(model), Budget())
