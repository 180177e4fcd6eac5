"""The SDK's model folder, and the edits of ``pipeline.json`` by which settings that it would lose reach it."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import read_text, write_text

if TYPE_CHECKING:
    from mmdeploy_parity.models.deployment import Deployment

PIPELINE, MANIFEST = 'pipeline.json', 'deploy.json'


def model_files(folder: Path) -> list[Path]:
    """Return the files that an SDK folder runs. There are none if it is no such folder."""
    if not ((folder / MANIFEST).is_file() and (folder / PIPELINE).is_file()):
        return []
    try:
        return [folder / model['net'] for model in json.loads(read_text(folder / MANIFEST))['models']]
    except (ValueError, KeyError, TypeError):
        raise InputError(f'{folder / MANIFEST} names no model. Write it again with --dump-info.') from None


def read_pipeline(folder: Path) -> dict[str, Any]:
    try:
        pipeline = json.loads(read_text(folder / PIPELINE))
        transforms(pipeline), last_task(pipeline)['component']
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{folder / PIPELINE} is no pipeline of the SDK's. Write it again with --dump-info.") from None
    return pipeline


def transforms(pipeline: Mapping[str, Any]) -> list[dict[str, Any]]:
    return pipeline['pipeline']['tasks'][0]['transforms']


def last_task(pipeline: Mapping[str, Any]) -> dict[str, Any]:
    return pipeline['pipeline']['tasks'][-1]


def copy_without_masks(folder: Path, target: Path) -> Path:
    """Copy a model, with the post-processing that reads only boxes, and that waits for them."""
    target.mkdir()
    for file in (folder / MANIFEST, *model_files(folder)):
        shutil.copyfile(file, target / file.name)
    pipeline = read_pipeline(folder)
    last_task(pipeline)['component'] = 'ResizeBBox'
    write_text(target / PIPELINE, json.dumps(pipeline))
    return target


def has_bare_pad_colour(pipeline: Mapping[str, Any]) -> bool:
    """Whether a Pad has ``pad_val=dict(img=114)``, on which the SDK segfaults."""
    values = [step.get('pad_val') for step in transforms(pipeline)]
    return any(isinstance(value, dict) and isinstance(value.get('img'), (int, float)) for value in values)


def mend_pipeline(pipeline: dict[str, Any], deployment: Deployment) -> list[str]:
    """Edit a pipeline as mmdeploy has written it, and return the changes in words."""
    preprocessor = deployment.model_cfg.model.get('data_preprocessor') or {}
    steps, params, changes = transforms(pipeline), last_task(pipeline).get('params') or {}, []
    position = max(index for index, step in enumerate(steps) if step['type'] == 'Normalize')
    normalise, last_pad = steps[position : position + 2]
    if preprocessor.get('rgb_to_bgr'):
        normalise['to_rgb'] = True
        changes.append('Normalize swaps the channels, as rgb_to_bgr does.')
    if preprocessor.get('pad_value') and last_pad['type'] == 'Pad':
        last_pad['pad_val'] = preprocessor['pad_value']
        changes.append(f'The last Pad has the pad_value {preprocessor["pad_value"]:g}.')
    if params.get('min_bbox_size') and 'rpn' in params:
        params['min_bbox_size'] = 0
        changes.append("The RPN's min_bbox_size no longer applies to the final boxes.")
    return changes + _mend_pad_colour(steps, position)


def _mend_pad_colour(steps: list[dict[str, Any]], position: int) -> list[str]:
    """Write the colour of a Pad before the Normalize at ``position`` in a form that the SDK obeys."""
    pad, normalise = steps[position - 1], steps[position]
    value = pad.get('pad_val') if pad['type'] == 'Pad' else None
    if not isinstance(value, dict) or 'img' not in value:
        return []
    colour = np.broadcast_to(value['img'], 3)
    if np.ptp(colour):
        # The SDK pads with one number. With the colour subtracted first, that number is 0 in every channel.
        pad['pad_val'] = 0
        normalise['mean'] = np.subtract(normalise['mean'], colour[::-1] if normalise['to_rgb'] else colour).tolist()
        steps.insert(position - 1, dict(type='Normalize', mean=colour.tolist(), std=[1, 1, 1], to_rgb=False))
        return ["Pad's colour is subtracted before it and added back after it, so all its channels count."]
    if np.ndim(value['img']) == 0:
        pad['pad_val'] = value['img']
        return ["Pad's colour is a plain number, since the SDK crashes on dict(img=number)."]
    return []
