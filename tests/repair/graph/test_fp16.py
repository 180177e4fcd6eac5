import numpy as np
import onnx
import pytest
import torch
from torch import nn

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.repair.extents import measure
from mmdeploy_parity.repair.fp16.limits import LARGEST
from mmdeploy_parity.repair.fp16.repair import Fp16Repairer
from tests.repair.graph.models import (
    FP16_FAULTS,
    FUSED_BY_THE_TOOLKIT,
    Formula,
    Similarity,
    after_conv,
    build_of,
    conv,
    export,
    fp32,
    pictures,
    relative_l2,
    simulate,
)

FP16_TOLERANCE = 2e-2


def repair_fp16(model, samples, without=()):
    return Fp16Repairer(model, samples).repair(without)


def case(name, count=4, **options):
    make, inputs = FP16_FAULTS[name]
    samples = pictures(count, inputs)
    return export(make, samples[0], **options), samples


def worst_simulated_error(worker, folder, model, original, samples):
    outputs = simulate(worker, build_of(model, folder), samples)
    return max(relative_l2(fp32(original, sample)[0], output[0]) for sample, output in zip(samples, outputs))


@pytest.mark.parametrize('opset', [11, 17])
@pytest.mark.parametrize('name', FP16_FAULTS)
def test_the_edited_model_is_a_drop_in_that_fits_fp16(name, opset):
    model, samples = case(name, opset=opset)
    before = model.SerializeToString()
    repair = repair_fp16(model, samples[:2])

    assert model.SerializeToString() == before
    onnx.checker.check_model(repair.model, full_check=True)
    assert repair.model.graph.input == model.graph.input
    assert repair.model.graph.output == model.graph.output
    assert repair.model.opset_import == model.opset_import
    for unseen in samples[2:]:
        assert relative_l2(fp32(model, unseen)[0], fp32(repair.model, unseen)[0]) < 1e-4
    assert max(extent.peak for extent in measure(repair.model, samples[2:]).values()) < LARGEST


@pytest.mark.slow
@pytest.mark.parametrize('name', FP16_FAULTS)
def test_the_simulator_passes_on_unseen_samples(name, worker, tmp_path):
    model, samples = case(name)
    if name not in FUSED_BY_THE_TOOLKIT:
        assert worst_simulated_error(worker, tmp_path, model, model, samples[2:]) > FP16_TOLERANCE
    repair = repair_fp16(model, samples[:2])
    assert worst_simulated_error(worker, tmp_path, repair.model, model, samples[2:]) < FP16_TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(('gain', 'seed'), [(2.5, 1), (4.0, 2), (10.0, 3)])
def test_channels_may_die_or_wake_on_unseen_samples(gain, seed, worker, tmp_path):
    seen, *unseen = pictures(3, 'xy', seed)
    unseen += [{name: 2 * image for name, image in seen.items()}, dict(x=seen['x'], y=0 * seen['y'])]
    model = export(lambda: Similarity(gain), seen, seed=seed)
    repair = repair_fp16(model, [seen])
    assert worst_simulated_error(worker, tmp_path, repair.model, model, unseen) < FP16_TOLERANCE


@pytest.mark.slow
def test_a_covariance_of_flat_images_does_not_cancel(worker, tmp_path):
    def correlation(x, y):
        mx, my = x.mean([2, 3], True), y.mean([2, 3], True)
        spread = ((x - mx) ** 2).mean([2, 3], True) + ((y - my) ** 2).mean([2, 3], True)
        return (2 * ((x * y).mean([2, 3], True) - mx * my) + 1e-4) / (spread + 1e-4)

    # These levels have few digits, so that fp32 itself does not cancel.
    levels = [(13.25, 9.75), (21.25, 17.75), (11.75, 27.25), (30.5, 15.25)]
    flat = [dict(x=np.full((1, 3, 24, 40), a, 'f'), y=np.full((1, 3, 24, 40), b, 'f')) for a, b in levels]
    model = export(lambda: Formula(correlation), flat[0])
    assert worst_simulated_error(worker, tmp_path, model, model, flat[1:]) > FP16_TOLERANCE
    repair = repair_fp16(model, flat[:1])
    assert worst_simulated_error(worker, tmp_path, repair.model, model, flat[1:]) < FP16_TOLERANCE


@pytest.mark.slow
def test_a_weighted_sum_that_cancels_is_centred(worker, tmp_path):
    class Weighted(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.weights = conv(3, 64), nn.Parameter(torch.rand(1, 64, 1, 1))

        def forward(self, x):
            agreement = (-0.008 * self.layer(x).abs().mean([2, 3], keepdim=True)).exp()
            weights = (self.weights / self.weights.sum()).split(32, 1)
            return 1 - sum((w * part).sum(1) for w, part in zip(weights, agreement.split(32, 1))).squeeze()

    samples = pictures(6)
    model = export(Weighted, samples[0])
    assert worst_simulated_error(worker, tmp_path, model, model, samples[2:]) > FP16_TOLERANCE
    repair = repair_fp16(model, samples[:2])
    assert worst_simulated_error(worker, tmp_path, repair.model, model, samples[2:]) < FP16_TOLERANCE


def test_a_difference_that_is_faint_on_the_samples_is_not_scaled_up():
    model = export(lambda: Formula(lambda x, y: ((x - y) ** 2 + (400 * x) ** 2).sqrt()), pictures(1, 'xy')[0])
    image = pictures(1)[0]['x']
    repair = repair_fp16(model, [dict(x=image, y=image + 1e-5)])
    assert max(extent.peak for extent in measure(repair.model, pictures(2, 'xy')).values()) < LARGEST


def test_equal_images_among_the_samples_do_not_prevent_the_repair():
    model, samples = case('similarity')
    equal = dict(x=samples[1]['x'], y=samples[1]['x'])
    assert 'normalise_ratio' in repair_fp16(model, [samples[0], equal]).edits


def test_dynamic_shapes_stay_dynamic():
    model, samples = case('similarity', dynamic_axes={name: [0, 2, 3] for name in 'xy'})
    repair = repair_fp16(model, samples[:2])
    other = {name: np.concatenate([samples[2][name], samples[3][name]])[..., :16, :24] for name in 'xy'}
    assert relative_l2(fp32(model, other)[0], fp32(repair.model, other)[0]) < 1e-4


def test_changes_name_the_layer_and_edits_can_be_left_out():
    model, samples = case('deep_activations')
    repair = repair_fp16(model, samples)
    assert repair.edits == ['rescale']
    assert repair.changes[0].startswith('/2/Conv: values up to')
    assert len(repair.model.graph.node) <= len(model.graph.node)  # The scales went into the weights.
    assert repair_fp16(model, samples, without=['rescale']) is None


def test_a_harmless_overflow_may_stay():
    def gated(x):
        return (x * x + 1).sqrt() / (1 + (x / 20).exp())

    samples = pictures(2)
    assert repair_fp16(export(lambda: after_conv(gated, 300), samples[0]), samples) is not None


@pytest.mark.parametrize(
    'make',
    [
        pytest.param(lambda: nn.Sequential(conv(3, 8), nn.ReLU(), conv(8, 4), nn.Softmax(1)), id='healthy'),
        pytest.param(lambda: after_conv(torch.square, 900), id='the output is too large'),
        pytest.param(lambda: after_conv(lambda x: x.square().sin(), 900), id='the operator needs the true value'),
        pytest.param(lambda: Formula(lambda x: (x + 1e-30).log()), id='the size of the guard matters'),
    ],
)
def test_there_is_no_repair(make):
    samples = pictures(2)
    assert repair_fp16(export(make, samples[0]), samples) is None


def test_an_unsafe_edit_is_dropped_and_a_safe_one_of_its_kind_stays():
    samples = pictures(2)
    model = export(lambda: Formula(lambda x: (x / (x + 1e-30), (x + 1e-20).log())), samples[0])
    repair = repair_fp16(model, samples)
    assert len(repair.changes) == 1
    assert 'the guard 1e-30' in repair.changes[0]


@pytest.mark.parametrize(('samples', 'message'), [([], 'at least one sample'), (pictures(1, 'z'), 'takes the inputs')])
def test_unusable_samples_are_refused(samples, message):
    with pytest.raises(InputError, match=message):
        repair_fp16(case('l2_norm')[0], samples)
