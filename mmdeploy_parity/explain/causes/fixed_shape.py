"""Causes that come with a file whose input has one size."""

from __future__ import annotations

import math
from collections.abc import Mapping

from mmdeploy_parity.explain.causes.base import Cause, NoRepair, Repair
from mmdeploy_parity.explain.causes.detector import DetectorCause
from mmdeploy_parity.explain.causes.export import ExportedDetector
from mmdeploy_parity.explain.causes.preprocessing import SOURCE, WHERE, letterboxed, longest_edge
from mmdeploy_parity.models.preprocessing import Steps, deployed_steps, reference_steps, step_kind
from mmdeploy_parity.models.reference import Imitation


class FixedInputShape(Cause):
    id = 'fixed_input_shape'
    summary = 'The file refuses images of other proportions'
    description = (
        "With no dynamic axes, the file takes only the export image's input shape. The pipeline gives images of other "
        'proportions another shape, which the file refuses.'
    )
    source = 'the deploy config'
    advice = 'Run with --fix, which exports with dynamic axes or, if the backend has none, pads to one shape.'

    def repair(self, export: ExportedDetector) -> Repair | NoRepair:
        deployment = export.deployment
        section = deployment.ir_section
        if deployment.backend == 'onnxruntime' and not deployment.is_partitioned:
            return Repair({f'{section}.dynamic_axes': _dynamic_axes(deployment.ir_config)})
        edge = longest_edge(reference_steps(deployment))
        if not edge or deployment.backend not in ('onnxruntime', 'rknn'):
            return NoRepair('Use a deploy config with dynamic axes, or with an input_shape.')
        divisor = (deployment.model_cfg.model.get('data_preprocessor') or {}).get('pad_size_divisor', 1)
        side = math.ceil(edge / divisor) * divisor
        changes: dict = {f'{section}.input_shape': [side, side]}
        if 'input_size_list' in deployment.deploy_cfg.backend_config:
            changes['backend_config.input_size_list'] = [[3, side, side]]
        return Repair(changes, letterboxed(export, (side, side)))


def _dynamic_axes(ir_config: Mapping) -> dict[str, dict[int, str]]:
    """Return the config's own dynamic axes, with the image's size and all that follows from it."""
    own = ir_config.get('dynamic_axes') or {}
    axes = {name: dict(named) for name, named in own.items()} if isinstance(own, Mapping) else {}
    axes.setdefault((ir_config.get('input_names') or ['input'])[0], {}).update({2: 'height', 3: 'width'})
    for position, name in enumerate(ir_config.get('output_names') or ()):
        free = (1,) if position < 2 and name != 'mask_logits' else (1, 2, 3)
        axes.setdefault(name, {}).update({axis: f'{name}_{axis}' for axis in free})
    return axes


class PadEnlarged(DetectorCause):
    id = 'pad_enlarged'
    summary = 'Images are padded further than in PyTorch'
    description = (
        "The fixed shape pads an image further than the model's own pipeline does. That changes the features near the "
        'right and bottom edges, and lets boxes reach into the padding.'
    )
    source = SOURCE
    advice = 'Accept it, or export with dynamic axes.'
    step = 'preprocessing'

    def locate(self, export: ExportedDetector) -> str | None:
        if export.deployment.input_shape is None:
            return None
        own, deployed = reference_steps(export.original or export.deployment), deployed_steps(export.deployment)
        differs_in_padding_alone = _rest(own) == _rest(deployed) and _padding(own) != _padding(deployed)
        return WHERE if differs_in_padding_alone else None

    def imitate(self, export: ExportedDetector) -> Imitation:
        steps = deployed_steps(export.deployment)
        return Imitation(self.id, edit_steps=lambda _: steps)

    def repair(self, export: ExportedDetector) -> NoRepair:
        return NoRepair('One shape must hold images of all proportions, so most get more padding than in PyTorch.')


def _padding(steps: Steps) -> Steps:
    return [_unscoped(step) for step in steps if step_kind(step) == 'Pad']


def _rest(steps: Steps) -> Steps:
    return [_unscoped(step) for step in steps if step_kind(step) != 'Pad']


def _unscoped(step: dict) -> dict:
    return {**step, 'type': step_kind(step)}
