import numpy as np
import onnx
import pytest
import torch

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.repair.split import split_outputs
from tests.repair.graph.models import Formula, build_of, conv, export, fp32, pictures, relative_l2, simulate


def head(arrange):
    """Pixel coordinates and probabilities, which ``arrange`` makes into outputs."""

    def forward(box, score, x):
        return arrange(box(x).sigmoid() * 640, score(x).sigmoid())

    return lambda: Formula(forward, conv(3, 4), conv(3, 3))


def levels(box, score):
    fused = [torch.cat([box[..., ::step], score[..., ::step]], 1).flatten(2) for step in (1, 2)]
    return torch.cat(fused, 2).transpose(1, 2)


def with_constant(box, score):
    return torch.cat([box, score, torch.ones(1, 1, 24, 32)], 1)


# A name, then the arrangement and the number of outputs after the split.
ARRANGEMENTS = {
    'plain': (lambda box, score: torch.cat([box, score], 1), 2),
    'flattened': (lambda box, score: torch.cat([box, score], -3).flatten(2), 2),
    'transposed': (lambda box, score: torch.cat([box, score], 1).permute(0, 2, 3, 1).reshape(1, -1, 7), 2),
    'nested': (levels, 4),
    'like_neighbours_stay_together': (lambda box, score: torch.cat([box, box + 5, score, 1 - score], 1), 2),
    'beside_other_outputs': (lambda box, score: (score, torch.cat([box, score], 1), box.mean(1)), 4),
    'with_constant': (with_constant, 2),
}


@pytest.mark.parametrize('name', ARRANGEMENTS)
def test_join_and_the_printed_code_give_the_original_outputs(name):
    arrange, count = ARRANGEMENTS[name]
    seen, unseen = pictures(2)
    model = export(head(arrange), seen)
    split = split_outputs(model, [seen])
    onnx.checker.check_model(split.model, full_check=True)
    parts = fp32(split.model, unseen)
    assert len(parts) == count

    application = dict(np=np, outputs=parts)
    exec(split.calling_code, application)
    for joined in (split.join(parts), application['outputs']):
        np.testing.assert_equal(joined, fp32(model, unseen))


@pytest.mark.slow
@pytest.mark.parametrize('name', ['transposed', 'nested'])
def test_every_column_survives_int8(name, worker, tmp_path):
    samples = pictures(8)
    model = export(head(ARRANGEMENTS[name][0]), samples[0])
    expected = fp32(model, samples[-1])[0]

    def worst_column(graph, join):
        outputs = simulate(worker, build_of(graph, tmp_path, samples[:-1]), samples[-1:])[0]
        return max(relative_l2(expected[..., column], join(outputs)[0][..., column]) for column in range(7))

    split = split_outputs(model, samples[:1])
    assert worst_column(model, list) > 0.5
    assert worst_column(split.model, split.join) < 0.1


def test_a_dynamic_batch_is_joined_too():
    samples = pictures(2)
    model = export(head(levels), samples[0], dynamic_axes=dict(x=[0]))
    split = split_outputs(model, samples)
    batch = dict(x=np.concatenate([sample['x'] for sample in samples]))
    np.testing.assert_equal(split.join(fp32(split.model, batch)), fp32(model, batch))


@pytest.mark.parametrize(
    'arrange',
    [
        pytest.param(lambda box, score: torch.cat([box / 640, score], 1), id='like ranges'),
        pytest.param(lambda box, score: (box, score), id='apart already'),
        pytest.param(lambda box, score: torch.cat([box, score], 1).cumsum(1), id='computed on afterwards'),
    ],
)
def test_there_is_nothing_to_split(arrange):
    samples = pictures(1)
    assert split_outputs(export(head(arrange), samples[0]), samples) is None


def test_join_refuses_the_outputs_of_the_original():
    samples = pictures(1)
    model = export(head(levels), samples[0])
    with pytest.raises(InputError, match='4 outputs, not 1'):
        split_outputs(model, samples).join(fp32(model, samples[0]))
