"""Faults in the call: what is fed, set against what should be, and outputs that come in another order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mmdeploy_parity.compare.tensors import relative_l2
from mmdeploy_parity.explain.causes import general as causes
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.output_order import METHOD, find_reordering
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.runtimes.rknn.explain.case import BuildChange
from mmdeploy_parity.runtimes.rknn.explain.feed_fit import Fit, relaid
from mmdeploy_parity.runtimes.rknn.explain.feed_reading import FeedReading, is_rescaled, value_range, with_other_sign
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port

# No usual mean and std leave a value as large as this, or differ from one another by such a factor.
_FAR = 8


def feed_changes(
    ports: Sequence[Port], inputs: Sequence[Arrays], fed: Sequence[Arrays], *, slack: float = 1e-5
) -> list[BuildChange]:
    """Return a change for each fault that the fed arrays show, in the order in which they must be applied.

    Args:
        slack: The relative error up to which what the graph sees counts as the sample itself.
    """
    reading = FeedReading(ports, inputs, fed)
    changes = [*_dtype_change(ports, reading), *_layout_change(ports, reading.fits), *_value_changes(ports, reading)]
    return changes + _order_change(ports, reading.fits) + _remainder(ports, inputs, fed, reading, slack)


def _on_inputs(
    cause: Cause, ports: Sequence[Port], slots: Sequence[int], evidence: str, method: str, edit: Callable
) -> list[BuildChange]:
    """Return the change that applies ``edit(slot, array)`` to some inputs, or none if there is no such input."""

    def feed(raw: Arrays) -> list[np.ndarray]:
        return [edit(slot, array) if slot in slots else array for slot, array in enumerate(raw)]

    return [BuildChange(cause, ', '.join(ports[slot].name for slot in slots), evidence, method, feed)] if slots else []


def _dtype_change(ports: Sequence[Port], reading: FeedReading) -> list[BuildChange]:
    evidence = ' '.join(
        f'{ports[slot].name} is fed as {dtype}, and its bytes are right as {reading.raws[slot][0].dtype}.'
        for slot, dtype in reading.mistyped.items()
    )
    slots, method = list(reading.mistyped), 'Fed the same bytes as the other type.'
    return _on_inputs(causes.InputDtype(), ports, slots, evidence, method, lambda _, raw: with_other_sign(raw))


def _layout_change(ports: Sequence[Port], fits: dict[int, Fit]) -> list[BuildChange]:
    def lay_out(slot: int, raw: np.ndarray) -> np.ndarray:
        return relaid(ports[slot], raw, fits[slot].layout, ports[fits[slot].source].shape)

    laid = [slot for slot, fit in fits.items() if fit.layout]
    evidence = ' '.join(_layout_evidence(ports[slot], fits[slot]) for slot in laid)
    found = _on_inputs(causes.InputLayout(), ports, laid, evidence, 'Fed the same values in the right layout.', lay_out)
    if all(_is_in_graph_order(ports[slot], fits[slot]) for slot in laid):
        advice = "Pass the same array with data_format='nchw', which hands it to the graph as it is."
        return [replace(change, advice=advice) for change in found]
    return found


def _value_changes(ports: Sequence[Port], reading: FeedReading) -> list[BuildChange]:
    """Return the changes for inputs that are fed in the wrong range, and then for those in the wrong channel order."""
    raws, rights, fits = reading.raws, reading.rights, reading.fits
    scaled = {slot: fit for slot, fit in fits.items() if is_rescaled(fit, rights[fit.source])}

    def rescale(slot: int, raw: np.ndarray) -> np.ndarray:
        shaped = raw.reshape(ports[fits[slot].source].shape)
        return (shaped * fits[slot].gain + fits[slot].offset).astype(np.float32)

    def flip(slot: int, raw: np.ndarray) -> np.ndarray:
        return (raw if slot in scaled else rescale(slot, raw))[:, ::-1]

    changes = []
    kinds = {slot: _scaling_cause(ports[slot], fit, raws[slot], rights[fit.source]) for slot, fit in scaled.items()}
    for cause in (causes.InputNormalizedTwice(), causes.InputNotNormalized(), causes.InputMeanStd()):
        slots = [slot for slot, kind in kinds.items() if isinstance(cause, kind)]
        evidence = ' '.join(_ranges(ports[slot], raws[slot], rights[fits[slot].source]) for slot in slots)
        changes += _on_inputs(cause, ports, slots, evidence, 'Fed the same arrays, scaled to the right range.', rescale)
    flipped = [slot for slot, fit in fits.items() if fit.flipped]
    evidence = 'The first fed channel holds the values of the last one that the ONNX model takes.'
    method = 'Fed the same arrays with their channels reversed.'
    return changes + _on_inputs(causes.InputChannelOrder(), ports, flipped, evidence, method, flip)


def edited_feed(ports: Sequence[Port], changes: Sequence[BuildChange], fed: Arrays) -> list[np.ndarray]:
    """Return what the application would pass for one sample with these changes, which apply in their order."""
    raw = [port.read(array) for port, array in zip(ports, fed)]
    for change in changes:
        raw = change.feed(raw) if change.feed else raw
    return [port.feed(array.reshape(port.shape)) for port, array in zip(ports, raw)]


def _is_in_graph_order(port: Port, fit: Fit) -> bool:
    """Tell whether an NHWC array for an NHWC graph has its axes moved all the same, as data_format='nhwc' does."""
    return port.has_channels_last_graph and fit.layout == 'NCHW'


def _layout_evidence(port: Port, fit: Fit) -> str:
    if _is_in_graph_order(port, fit):
        return f"{port.name} is fed in the graph's own layout, {list(port.shape)}, and read as {list(port.fed_shape)}."
    return f'The memory of {port.name} is in {"another order" if port.has_channels_last_graph else fit.layout}.'


def _scaling_cause(port: Port, fit: Fit, raws: Arrays, rights: Arrays) -> type[Cause]:
    """Where neither the fed values nor the right ones are pixels, the caller has normalised once, in its own way."""
    extents = [max(float(np.abs(array).max()) for array in arrays) for arrays in (raws, rights)]
    if not port.is_image or port.normalises or max(extents) > _FAR or not 1 / _FAR < np.mean(fit.gain) < _FAR:
        return causes.InputNormalizedTwice if _shrinks(fit) else causes.InputNotNormalized
    is_only_divided = all(array.min() >= 0 and array.max() <= 1 for array in raws)
    return causes.InputNotNormalized if is_only_divided else causes.InputMeanStd


def _shrinks(fit: Fit) -> bool:
    """Tell whether the fed values have had more taken from them than they should."""
    gain = float(np.mean(fit.gain))
    return gain > 1 if abs(gain - 1) > 0.1 else float(np.mean(fit.offset)) > 0


def _ranges(port: Port, raws: Arrays, rights: Arrays) -> str:
    return f'{port.name} is fed {value_range(raws)}, where the model needs {value_range(rights)}.'


def _order_change(ports: Sequence[Port], fits: dict[int, Fit]) -> list[BuildChange]:
    moved = {fit.source: slot for slot, fit in fits.items() if fit.source != slot}
    if not moved:
        return []

    def reorder(raw: Arrays) -> list[np.ndarray]:
        return [raw[moved.get(position, position)] for position in range(len(raw))]

    where = ', '.join(ports[source].name for source in sorted(moved))
    evidence = ' '.join(
        f'{ports[slot].name} is fed the values of {ports[source].name}.' for source, slot in moved.items()
    )
    return [BuildChange(causes.InputOrder(), where, evidence, "Fed the same arrays in the model's order.", reorder)]


def _remainder(
    ports: Sequence[Port], inputs: Sequence[Arrays], fed: Sequence[Arrays], reading: FeedReading, slack: float
) -> list[BuildChange]:
    """Return a change that feeds the right arrays outright, for what no change of the fed ones can put right."""
    fits, raws = reading.fits, reading.raws
    differing = [
        slot
        for slot, port in enumerate(ports)
        if any(relative_l2(row[slot], port.normalise(port.read(ours[slot]))) > slack for row, ours in zip(inputs, fed))
    ]
    if not differing:
        return []
    where, method = ', '.join(ports[slot].name for slot in differing), 'Fed the right arrays.'
    # Normalised values that were then cast to integers have lost too much to be fitted.
    if all(slot not in fits and _truncates_inputs(ports[slot], slot, inputs, fed) for slot in differing):
        evidence = f'{where} is fed the normalised values, cut to whole numbers: {value_range(raws[differing[0]])}.'
        return [BuildChange(causes.InputNormalizedTwice(), where, evidence, method, replaces_feed=True)]
    evidence = (
        f"What is fed for {where} differs from the ONNX model's input in a way that is no known fault, such as another "
        'picture, resize, padding or rounding.'
    )
    return [BuildChange(None, where, evidence, method, replaces_feed=True)]


def _truncates_inputs(port: Port, slot: int, inputs: Sequence[Arrays], fed: Sequence[Arrays]) -> bool:
    return port.normalises and all(
        ours[slot].dtype.kind in 'iu' and np.abs(port.read(ours[slot]) - row[slot]).max() < 1
        for ours, row in zip(fed, inputs)
    )


def output_order_change(
    reference: Sequence[Arrays], outputs: Sequence[Arrays], names: Sequence[str]
) -> BuildChange | None:
    """Return the change for outputs that match the reference's far better in another order."""
    found = find_reordering(reference, outputs, names)
    if found is None:
        return None
    return BuildChange(causes.OutputOrder(), found.where, found.evidence, METHOD, output_order=found.positions)
