"""Faults in the calibration data: its range, its colours and its size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from mmdeploy_parity.explain.causes import general as causes
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.runtimes.rknn.explain.case import BuildCase, BuildChange
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port
from mmdeploy_parity.samples.arrays import is_array_file
from mmdeploy_parity.store.spool import Mapped

ENOUGH_SAMPLES = 20
# So few samples can differ from the test data in any way by chance.
VERY_FEW_SAMPLES = 2
_SAMPLES_TO_READ = 64
_SAMPLES_TO_COMPARE = 3


@dataclass(frozen=True)
class Spread:
    """The raw values of one input over many samples. ``channels`` holds each channel's mean and deviation."""

    low: float
    high: float
    channels: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray) -> Spread:
        count = array.shape[1] if array.ndim == 4 else 1
        rows = (np.moveaxis(array, 1, 0) if count > 1 else array).reshape(count, -1)
        return cls(
            float(array.min()), float(array.max()), np.array([rows.mean(1, dtype=float), rows.std(1, dtype=float)])
        )

    @classmethod
    def pooled(cls, spreads: Sequence[Spread]) -> Spread:
        channels = np.mean([spread.channels for spread in spreads], axis=0)
        return cls(min(spread.low for spread in spreads), max(spread.high for spread in spreads), channels)

    def mismatch(self, other: Spread, gain: np.ndarray | float = 1, offset: np.ndarray | float = 0) -> float:
        """Return the factor, 1 at best, by which these values miss the range of ``other`` once they are rescaled."""
        low, high = np.mean(self.low * gain + offset), np.mean(self.high * gain + offset)
        shared = min(high, other.high) - max(low, other.low)
        return float((max(high, other.high) - min(low, other.low)) / shared) if shared > 0 else np.inf


def calibration_changes(case: BuildCase) -> list[BuildChange]:
    """Return a change for each fault of which the calibration data shows a sign."""
    ports = case.model.calibration_ports
    stored = spreads(case.model.calibration())
    wanted = spreads([*map(Port.denormalise, ports, inputs)] for inputs in case.inputs)
    found = [_range_change(case, stored, wanted), _colour_change(case, stored, wanted)]
    if len(case.model.build.calibration) < ENOUGH_SAMPLES and len(case.inputs) > 1:
        found.append(more_calibration(case))
    return [change for change in found if change]


def calibration_warnings(case: BuildCase, *, fails: bool) -> list[BuildChange]:
    """Return the faults that are so plain from the data that they are worth naming with no experiment.

    Args:
        fails: Whether the model fails. Its settings may then be wrong, which makes any data look out of place.
    """
    model, count = case.model, len(case.model.build.calibration)
    can_compare = not fails and min(count, len(case.inputs)) >= _SAMPLES_TO_COMPARE
    wanted = Mapped(lambda inputs: [*map(Port.denormalise, model.calibration_ports, inputs)], case.inputs)
    found = []
    for change in calibration_changes(case):
        if change.adds_calibration:
            continue
        if not isinstance(change.cause, causes.CalibrationChannelOrder):
            is_plain = can_compare
        elif case.takes_bgr is not None and not any(map(is_array_file, model.build.calibration[0])):
            is_plain = True
        else:
            is_plain = can_compare and _leaning(model.calibration()) * _leaning(wanted) < 0
        found += [change] if is_plain else []
    return found + ([more_calibration(case)] if count <= VERY_FEW_SAMPLES else [])


def _leaning(rows: Iterable[Arrays]) -> int:
    """Return 1 or -1 if the first channel is brighter or darker than the last beyond chance, and otherwise 0."""
    colours = ([array for array in row if array.ndim == 4 and array.shape[1] == 3] for row in rows)
    leads = [float(np.mean(row[0][:, 0]) - np.mean(row[0][:, 2])) for row in islice(colours, _SAMPLES_TO_READ)]
    error = np.std(leads, ddof=1) / np.sqrt(len(leads))
    return int(np.sign(np.mean(leads))) if abs(np.mean(leads)) > 3 * error else 0


def spreads(rows: Iterable[Arrays]) -> list[Spread]:
    by_sample = [list(map(Spread.of, row)) for row in islice(rows, _SAMPLES_TO_READ)]
    return list(map(Spread.pooled, zip(*by_sample)))


def _range_change(case: BuildCase, stored: Sequence[Spread], wanted: Sequence[Spread]) -> BuildChange | None:
    ports, maps = case.model.calibration_ports, {}
    for slot, (port, ours, theirs) in enumerate(zip(ports, stored, wanted)):
        if port.dtype.kind != 'f' or ours.mismatch(theirs) < 1.8 or ours.high == ours.low:
            continue
        usual: list[tuple] = [(port.std, port.mean), (1 / port.std, -port.mean / port.std), (255, 0), (1 / 255, 0)]
        best = min(usual, key=lambda pair: ours.mismatch(theirs, *pair))
        if ours.mismatch(theirs, *best) < min(2, ours.mismatch(theirs) / 1.5):
            maps[slot] = best
        elif len(case.model.build.calibration) > VERY_FEW_SAMPLES:
            gain = (theirs.high - theirs.low) / (ours.high - ours.low)
            maps[slot] = gain, theirs.low - gain * ours.low
    if not maps:
        return None

    def rescale(row: Arrays) -> list[np.ndarray]:
        return [
            (raw.astype(np.float32) * maps[slot][0] + maps[slot][1]).astype(np.float32) if slot in maps else raw
            for slot, raw in enumerate(row)
        ]

    evidence = ' '.join(
        f'{ports[slot].name} is calibrated on {stored[slot].low:.4g} to {stored[slot].high:.4g}, and needs '
        f'{wanted[slot].low:.4g} to {wanted[slot].high:.4g}.'
        for slot in maps
    )
    method = 'Calibrated on the same samples, scaled to the range of the inputs.'
    where = ', '.join(ports[slot].name for slot in maps)
    return BuildChange(causes.CalibrationRangeMismatch(), where, evidence, method, calibration=rescale)


def _colour_sign(case: BuildCase, slot: int, stored: Spread, wanted: Spread) -> str:
    """Say what shows that one input's calibration data has its channels reversed. It is empty if nothing does."""
    build, name = case.model.build, case.model.calibration_ports[slot].name
    are_images = not any(is_array_file(row[slot]) for row in build.calibration)
    if are_images and case.takes_bgr is not None:
        read_as_bgr = build.reads_calibration_as_bgr(slot)
        if read_as_bgr == case.takes_bgr:
            return ''
        read, taken = ('BGR', 'RGB') if read_as_bgr else ('RGB', 'BGR')
        return f'The calibration images are read as {read}, and {name} takes {taken}.'
    # Each side relative to its own size, since its range may be at fault too.
    ours, theirs = _tint(stored), _tint(wanted)
    if np.abs(ours[:, ::-1] - theirs).sum() < 0.7 * np.abs(ours - theirs).sum() - 0.01:
        means = [', '.join(f'{mean:.3g}' for mean in side.channels[0]) for side in (stored, wanted)]
        return f'The channel means of {name} are {means[0]} in calibration, and {means[1]} in the test.'
    return ''


def _colour_change(case: BuildCase, stored: Sequence[Spread], wanted: Sequence[Spread]) -> BuildChange | None:
    ports = case.model.calibration_ports
    colours = [slot for slot, port in enumerate(ports) if port.is_colour]
    signs = {slot: sign for slot in colours if (sign := _colour_sign(case, slot, stored[slot], wanted[slot]))}
    if not signs:
        return None

    def flip(row: Arrays) -> list[np.ndarray]:
        return [raw[:, ::-1] if slot in signs else raw for slot, raw in enumerate(row)]

    method = 'Calibrated on the same samples with their channels reversed.'
    where = ', '.join(ports[slot].name for slot in signs)
    return BuildChange(causes.CalibrationChannelOrder(), where, ' '.join(signs.values()), method, calibration=flip)


def _tint(spread: Spread) -> np.ndarray:
    return (spread.channels - spread.channels.mean(1, keepdims=True)) / (spread.channels[1].mean() or 1)


def more_calibration(case: BuildCase) -> BuildChange:
    count = len(case.model.build.calibration)
    method = 'Added half of the test samples to the calibration data and judged the other half, then the other way.'
    evidence = f'The model was calibrated on {plural(count, "sample")}.'
    return BuildChange(
        causes.CalibrationTooSmall(), ', '.join(case.model.input_names), evidence, method, adds_calibration=True
    )
