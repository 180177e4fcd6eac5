"""Faults in the call: what is fed, set against what should be, and outputs that come in another order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from mmdeploy_parity.compare.tensors import relative_l2
from mmdeploy_parity.explain.causes import general as causes
from mmdeploy_parity.explain.causes.base import Cause
from mmdeploy_parity.explain.output_order import METHOD, find_reordering
from mmdeploy_parity.runners.engine import Arrays
from mmdeploy_parity.runtimes.rknn.explain.case import BuildCase, Remedy
from mmdeploy_parity.runtimes.rknn.explain.feed_fit import EXACT, Fit, best_fit, relaid
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port
from mmdeploy_parity.store.spool import Mapped

_SAMPLES_TO_FIT = 8
# Another resize or a JPEG round trip leaves less of the variance than this. Another picture leaves more.
_RECOGNISED = 0.1
_NEGLIGIBLE = 0.01


def feed_remedies(case: BuildCase) -> list[Remedy]:
    """Return a remedy for each fault that the fed arrays show, in the order in which they must be applied."""
    ports = case.model.ports
    fed, inputs = case.fed[:_SAMPLES_TO_FIT], case.inputs[:_SAMPLES_TO_FIT]
    raws = [[port.read(row[slot]) for row in fed] for slot, port in enumerate(ports)]
    rights = [[port.denormalise(row[slot]) for row in inputs] for slot, port in enumerate(ports)]
    fits = _assign(ports, raws, rights)
    remedies = []

    def add(cause: Cause, slots: Sequence[int], evidence: str, method: str, edit: Callable) -> None:
        def on_slots(raw: Arrays) -> list[np.ndarray]:
            return [edit(slot, array) if slot in slots else array for slot, array in enumerate(raw)]

        if slots:
            remedies.append(Remedy(cause, ', '.join(ports[slot].name for slot in slots), evidence, method, on_slots))

    def lay_out(slot: int, raw: np.ndarray) -> np.ndarray:
        return relaid(ports[slot], raw, fits[slot].layout, ports[fits[slot].source].shape)

    def rescale(slot: int, raw: np.ndarray) -> np.ndarray:
        shaped = raw.reshape(ports[fits[slot].source].shape)
        return (shaped * fits[slot].gain + fits[slot].offset).astype(np.float32)

    def flip(slot: int, raw: np.ndarray) -> np.ndarray:
        return (raw if slot in scaled else rescale(slot, raw))[:, ::-1]

    laid = [slot for slot, fit in fits.items() if fit.layout]
    evidence = '; '.join(f'the memory of {ports[slot].name} is in {fits[slot].layout}' for slot in laid)
    add(
        causes.InputLayout(),
        laid,
        f'{evidence[:1].upper()}{evidence[1:]}.',
        'Fed the same values in the right layout.',
        lay_out,
    )
    scaled = {slot: fit for slot, fit in fits.items() if _is_rescaled(fit, rights[fit.source])}
    for cause, twice in ((causes.InputNormalizedTwice(), True), (causes.InputNotNormalized(), False)):
        slots = [slot for slot, fit in scaled.items() if _shrinks(fit) == twice]
        evidence = ' '.join(_ranges(ports[slot], raws[slot], rights[fits[slot].source]) for slot in slots)
        add(cause, slots, evidence, 'Fed the same arrays, scaled to the right range.', rescale)
    flipped = [slot for slot, fit in fits.items() if fit.flipped]
    evidence = 'The first fed channel holds the values of the last one that the ONNX model takes.'
    add(causes.InputChannelOrder(), flipped, evidence, 'Fed the same arrays with their channels reversed.', flip)
    return remedies + _order_remedy(ports, fits) + _remainder(case, fits, raws)


def _assign(ports: Sequence[Port], raws: Sequence[Arrays], rights: Sequence[Arrays]) -> dict[int, Fit]:
    """Return, for each position whose array can be recognised, the input that it was meant for and how it was made."""
    table = [[best_fit(port, raw, *source) for source in enumerate(rights)] for port, raw in zip(ports, raws)]
    costs = np.array([[min(fit.residual, 1.0) if fit else 1e6 for fit in row] for row in table])
    order = linear_sum_assignment(costs)[1]
    moved = order != np.arange(len(ports))
    chosen = costs[np.arange(len(ports)), order][moved]
    if (chosen > _RECOGNISED).any() or costs.diagonal()[moved].sum() <= 2 * chosen.sum() + EXACT / 10:
        order = np.arange(len(ports))
    fits = {slot: table[slot][source] for slot, source in enumerate(order)}
    return {slot: fit for slot, fit in fits.items() if fit and fit.residual <= _RECOGNISED}


def _is_rescaled(fit: Fit, rights: Arrays) -> bool:
    gain, offset = fit.gain, fit.offset
    if fit.flipped and len(gain) == 3:
        # A caller who normalises BGR with the figures for RGB has made one mistake. Its two halves then cancel.
        gain, offset = gain * gain[::-1], offset * gain[::-1] + offset[::-1]
    # A blurred or noisy copy of the right picture has a slope of its own.
    slack = _NEGLIGIBLE + 2 * math.sqrt(fit.residual)
    return bool(np.abs(gain - 1).max() > slack or np.abs(offset).max() > slack * max(map(np.ptp, rights)))


def _shrinks(fit: Fit) -> bool:
    """Tell whether the fed values have had more taken from them than they should."""
    gain = float(np.mean(fit.gain))
    return gain > 1 if abs(gain - 1) > 0.1 else float(np.mean(fit.offset)) > 0


def _ranges(port: Port, raws: Arrays, rights: Arrays) -> str:
    return f'{port.name} is fed {value_range(raws)}, where these settings need {value_range(rights)}.'


def value_range(arrays: Arrays) -> str:
    return f'{min(float(array.min()) for array in arrays):.4g} to {max(float(array.max()) for array in arrays):.4g}'


def _order_remedy(ports: Sequence[Port], fits: dict[int, Fit]) -> list[Remedy]:
    moved = {fit.source: slot for slot, fit in fits.items() if fit.source != slot}
    if not moved:
        return []

    def reorder(raw: Arrays) -> list[np.ndarray]:
        return [raw[moved.get(position, position)] for position in range(len(raw))]

    where = ', '.join(ports[source].name for source in sorted(moved))
    evidence = ' '.join(
        f'{ports[slot].name} is fed the values of {ports[source].name}.' for source, slot in moved.items()
    )
    return [Remedy(causes.InputOrder(), where, evidence, "Fed the same arrays in the model's order.", reorder)]


def _remainder(case: BuildCase, fits: dict[int, Fit], raws: Sequence[Arrays]) -> list[Remedy]:
    """Return a remedy that feeds the right arrays outright, for what no change of the fed ones can put right."""
    ports, seen = case.model.ports, Mapped(case.model.seen, case.fed)
    differing = [
        slot
        for slot in range(len(ports))
        if any(relative_l2(inputs[slot], ours[slot]) > 1e-5 for inputs, ours in zip(case.inputs, seen))
    ]
    if not differing:
        return []
    where, method = ', '.join(ports[slot].name for slot in differing), 'Fed the right arrays.'
    # Normalised values that were then cast to integers have lost too much to be fitted.
    if all(slot not in fits and _truncates_inputs(case, slot) for slot in differing):
        evidence = f'{where} is fed the normalised values, cut to whole numbers: {value_range(raws[differing[0]])}.'
        return [Remedy(causes.InputNormalizedTwice(), where, evidence, method, replaces_feed=True)]
    evidence = (
        f"What is fed for {where} differs from the ONNX model's input in a way that is no known fault, such as another "
        'picture, resize, padding or rounding.'
    )
    return [Remedy(None, where, evidence, method, replaces_feed=True)]


def _truncates_inputs(case: BuildCase, slot: int) -> bool:
    port = case.model.ports[slot]
    return port.normalises and all(
        fed[slot].dtype.kind in 'iu' and np.abs(port.read(fed[slot]) - inputs[slot]).max() < 1
        for fed, inputs in zip(case.fed, case.inputs)
    )


def output_order_remedy(reference: Sequence[Arrays], outputs: Sequence[Arrays], names: Sequence[str]) -> Remedy | None:
    """Return the remedy for outputs that match the reference's far better in another order."""
    found = find_reordering(reference, outputs, names)
    if found is None:
        return None
    return Remedy(causes.OutputOrder(), found.where, found.evidence, METHOD, output_order=found.positions)
