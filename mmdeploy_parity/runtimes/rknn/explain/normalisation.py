"""Settings whose mean and std do not turn pixels into what the model takes, and the settings that do."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from mmdeploy_parity.explain.causes.general import InputMeanStd, InputNotNormalized
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.runtimes.rknn.explain.calibration import spreads
from mmdeploy_parity.runtimes.rknn.explain.case import BuildCase, BuildChange
from mmdeploy_parity.runtimes.rknn.explain.feed_reading import FeedReading, is_rescaled
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.ports import Port
from mmdeploy_parity.samples.arrays import is_array_file

_SAMPLES_TO_READ = 16
# No usual normalisation leaves a value as large as this, and nearly every picture has one.
_BRIGHT = 8
# Random test tensors have tails beyond the range of pixels, but not this share of their values.
_OUTSIDE = 0.1


@dataclass(frozen=True)
class NormalisationFault:
    """The change, and the build with the right mean and std."""

    change: BuildChange
    corrected: RknnModel

    def applied_to(self, case: BuildCase, scratch: Path) -> BuildCase:
        build = recalibrated(self.corrected, case.model, case.inputs, scratch)
        return replace(case, model=RknnModel(build).at(case.inputs[0]), shipped=case.model)


def are_pixels(arrays: Iterable[np.ndarray]) -> bool:
    extremes = [(array.min(), array.max()) for array in islice(arrays, _SAMPLES_TO_READ)]
    return bool(np.min(extremes) > -0.5 and _BRIGHT < np.max(extremes) < 255.5)


def are_impossible_pixels(arrays: Iterable[np.ndarray]) -> bool:
    shares = [np.mean((array < -1) | (array > 256)) for array in islice(arrays, _SAMPLES_TO_READ)]
    return bool(np.mean(shares) > _OUTSIDE)


def normalisation_fault(model: RknnModel, inputs: Sequence[Arrays], fed: Sequence[Arrays]) -> NormalisationFault | None:
    """Find a wrong mean or std in the settings. Only where plain pixels are fed is the caller not to blame."""
    reading = FeedReading(model.ports, inputs, fed)
    wanted = {slot: port for slot in range(len(model.ports)) if (port := _wanted_port(model, reading, slot))}
    if not wanted:
        return None
    ports = [wanted.get(slot, port) for slot, port in enumerate(model.ports)]
    config = _mean_and_std(ports)
    evidence = ' '.join(
        f'The settings give {port.name} {_describe(model.ports[slot])}, and the model needs {_describe(port)}.'
        for slot, port in wanted.items()
    )
    is_set = any(model.ports[slot].normalises or model.takes_pixels(slot) for slot in wanted)
    change = BuildChange(
        InputMeanStd() if is_set else InputNotNormalized(),
        ', '.join(port.name for port in wanted.values()),
        evidence,
        "Built the model with the model's own mean and std, and fed it the same pixels.",
        corrects_settings=True,
        advice=_advice(model.build.config, config),
    )
    return NormalisationFault(change, RknnModel(model.build.with_config(**config)).at(inputs[0]))


def _mean_and_std(ports: Sequence[Port]) -> dict:
    """Return the toolkit's settings for these ports. None stands for a setting that would change nothing."""
    return dict(
        mean_values=[_per_channel(port, port.mean) for port in ports] if any(p.mean.any() for p in ports) else None,
        std_values=[_per_channel(port, port.std) for port in ports] if any((p.std != 1).any() for p in ports) else None,
    )


def recalibrated(corrected: RknnModel, shipped: RknnModel, inputs: Sequence[Arrays], scratch: Path) -> RknnBuild:
    """Return the corrected build. Calibration arrays that were scaled to suit the wrong settings are scaled back."""
    build = corrected.build
    if not build.quantises or not all(is_array_file(file) for row in build.calibration for file in row):
        return build
    stored = spreads(shipped.calibration())

    def mismatch(model: RknnModel) -> float:
        wanted = spreads([*map(Port.denormalise, model.calibration_ports, row)] for row in inputs)
        return max(ours.mismatch(theirs) for ours, theirs in zip(stored, wanted))

    if mismatch(corrected) <= mismatch(shipped):
        return build
    rows = []
    for number, row in enumerate(build.calibration):
        rows.append([scratch / f'pixels_{number}_{slot}.npy' for slot in range(len(row))])
        for file, port, seen in zip(rows[-1], corrected.calibration_ports, shipped.seen_in_calibration(row)):
            np.save(file, port.denormalise(seen))
    return build.model_copy(update={'calibration': rows})


def _wanted_port(model: RknnModel, reading: FeedReading, slot: int) -> Port | None:
    """Return an input with the mean and std that its pixels need, if those are not the settings'."""
    port, fit = model.ports[slot], reading.fits.get(slot)
    if not port.is_image or port.passes_through or not are_pixels(reading.raws[slot]):
        return None
    if model.takes_pixels(slot):
        trained = model.trained_ports[slot]
        can_be_set = not port.has_channels_last_graph or np.ptp(trained.mean) == np.ptp(trained.std) == 0
        return trained if can_be_set and _differ(port, trained) else None
    if port.has_channels_last_graph or not (fit and fit.source == slot and is_rescaled(fit, reading.rights[slot])):
        return None
    gain, offset = (values[::-1] if fit.flipped else values for values in (fit.gain, fit.offset))
    return replace(port, mean=_tidy((port.mean - offset) / gain), std=_tidy(port.std / gain))


def _differ(port: Port, trained: Port) -> bool:
    """Tell whether black or white comes out differently, by more than the rounding of a published figure."""
    shifts = [(pixel - port.mean) / port.std * trained.std + trained.mean - pixel for pixel in (0, 255)]
    return bool(np.abs(shifts).max() > 0.5)


def _tidy(fitted: np.ndarray) -> np.ndarray:
    whole = np.rint(fitted) + 0
    is_whole = np.abs(fitted - whole) < np.where(whole, 1e-3 * np.abs(whole), 1e-2)
    return whole if is_whole.all() else np.vectorize(lambda value: float(f'{value:.6g}'))(fitted)


def _per_channel(port: Port, values: np.ndarray) -> list[float]:
    channels = port.shape[1] if len(port.shape) > 1 else 1
    return [int(value) if value == int(value) else value for value in np.resize(values, channels).tolist()]


def _describe(port: Port) -> str:
    mean, std = (_per_channel(port, values) for values in (port.mean, port.std))
    return f'the mean {mean[0] if len(set(mean)) == 1 else mean} and the std {std[0] if len(set(std)) == 1 else std}'


def _advice(before: dict, after: dict) -> str:
    steps = [f'set {key}={value}' for key, value in after.items() if value is not None]
    dropped = [key for key, value in after.items() if value is None and key in before]
    steps += [f'drop {" and ".join(dropped)}'] if dropped else []
    return f'In the settings, {" and ".join(steps)}. Go on feeding the pixels as they are.'
