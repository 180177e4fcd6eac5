"""Edit the plan that the first step of hybrid quantisation writes, as Rockchip documents it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import yaml
from pydantic import BaseModel

from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.runtimes.rknn.toolkit.build import Range, RknnBuild


class PlanEdits(BaseModel):
    """A build's ``fp16_tensors`` and ``tensor_ranges`` by the toolkit's names, without those that it has fused away."""

    fp16: list[str] = []
    ranges: dict[str, Range] = {}


def edit_plan(plan: dict[str, Any], build: RknnBuild) -> PlanEdits:
    """Change a plan as a build asks, and return what was changed."""
    entries = {str(name): entry for name, entry in plan['quantize_parameters'].items()}
    edits = PlanEdits(fp16=[name for name in _variants(build.fp16_tensors, entries) if not name.endswith('_int8')])
    for tensor, span in build.tensor_ranges.items():
        own = next((entries[name] for name in (f'{tensor}_int8', tensor, f'{tensor}-rs') if name in entries), None)
        # A variant with another range holds other values, such as those of a convolution that reads the tensor.
        for name in _variants([tensor], entries) if own else []:
            if _range_of(entries[name]) == _range_of(own):
                edits.ranges[name] = span
    for name, (low, high) in edits.ranges.items():
        entries[name].update(min=[low], max=[high])
    plan['custom_quantize_layers'] = {**(plan['custom_quantize_layers'] or {}), **dict.fromkeys(edits.fp16, 'float16')}
    return edits


def with_plan(build: RknnBuild, calibrated: str, edited: str) -> RknnBuild:
    """Return a build with the changes that a user has made to its plan, as far as its fields can state them."""
    try:
        before, after = yaml.safe_load(calibrated), yaml.safe_load(edited)
        entries = [
            (str(name), entry, before['quantize_parameters'][name])
            for name, entry in after['quantize_parameters'].items()
        ]
        ranges = {
            name: (min(new['min']), max(new['max'])) for name, new, old in entries if _range_of(new) != _range_of(old)
        }
        kept = list(map(str, after['custom_quantize_layers'] or {}))
    except (yaml.YAMLError, KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f'The plan of hybrid quantisation is not of the form that the first step wrote ({describe(error)}).'
        ) from error
    return build.model_copy(update=dict(fp16_tensors=kept, tensor_ranges=ranges))


def _variants(tensors: Iterable[str], names: Iterable[str]) -> list[str]:
    """Where the toolkit rewrites a layer, it adds endings such as "-rs" or "_mm" to the tensor's name."""
    stems = '|'.join(map(re.escape, tensors))
    wanted = re.compile(f'({stems})([-_#][a-z]{{2,4}}[0-9]?)*')
    return list(filter(wanted.fullmatch, names)) if stems else []


def _range_of(entry: Any) -> tuple[Any, Any]:
    return entry['min'], entry['max']
