"""Samples for each shape of ``dynamic_input``. Each is a model of its own in the file, and can be wrong alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.samples.arrays import resampled
from mmdeploy_parity.tasks.tensors import TensorSample

Shapes = tuple[tuple[int, ...], ...]


def shapes_of(arrays: Arrays) -> Shapes:
    return tuple(array.shape for array in arrays)


def stretched(sample: TensorSample, shapes: Shapes) -> TensorSample:
    return replace(sample, inputs=lambda: list(map(resampled, sample.inputs(), shapes)))


def at_every_shape(
    samples: Sequence[TensorSample],
    listed: Sequence[Shapes],
    run: Run,
    resize: Callable[[TensorSample, Shapes], TensorSample] = stretched,
) -> list[TensorSample]:
    """Return the samples that have a listed shape, and resized ones for each shape that none has."""
    own = [shapes_of(sample.inputs()) for sample in samples]
    missing = [shapes for shapes in listed if shapes not in own]
    kept = [sample for sample, shapes in zip(samples, own) if shapes in listed]
    wanted = [(sample, shapes) for shapes in missing for sample in samples]
    if not missing:
        wanted = [(sample, listed[0]) for sample, shapes in zip(samples, own) if shapes not in listed]
    if wanted:
        sizes = '; '.join(map(_label, missing or listed[:1]))
        run.notice(f'Every shape of dynamic_input is run, so samples were resized to {sizes}.')
    return kept + [
        replace(resize(sample, shapes), name=f'{sample.name} at {_label(shapes)}') for sample, shapes in wanted
    ]


def _label(shapes: Shapes) -> str:
    return ', '.join('x'.join(map(str, shape)) for shape in shapes)
