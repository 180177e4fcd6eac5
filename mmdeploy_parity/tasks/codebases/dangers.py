"""What the configs alone show that an export will ignore, for a stage that compares only the graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from mmdeploy_parity.explain.causes.preprocessing import AnyPipelineDiffers
from mmdeploy_parity.models.codebase import step_name
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.preprocessing import has_two_pipelines


def known_dangers(deployment: Deployment) -> Iterator[tuple[str, str]]:
    """Yield the id of each cause that the configs show, with a warning."""
    model_cfg = deployment.model_cfg
    steps = _steps(model_cfg.get('test_pipeline'))
    if deployment.input_shape and any(_loses_ratio(step, deployment) for step in steps):
        yield 'keep_ratio_dropped', 'input_shape makes the export ignore keep_ratio, so images will be stretched'
    if deployment.codebase != 'mmpose' and 'test_pipeline' in model_cfg and has_two_pipelines(deployment):
        yield AnyPipelineDiffers.id, AnyPipelineDiffers.warning
    test_cfg = model_cfg.model.get('test_cfg') or {}
    if isinstance(test_cfg, Mapping):
        yield from _ignored_test_settings(deployment, test_cfg)


def _ignored_test_settings(deployment: Deployment, test_cfg: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    options, model = deployment.deploy_cfg.codebase_config, deployment.model_cfg.model
    restored = options.get('restore') or {}
    if test_cfg.get('flip_test') and not restored.get('flip_indices'):
        yield 'flip_test_dropped', 'the export ignores flip_test=True'
    if str(test_cfg.get('mode')).startswith('slide') and not restored.get('slide'):
        yield 'slide_mode_dropped', "the export ignores mode='slide', and runs on the whole image"
    if deployment.codebase == 'mmseg' and (model.get('data_preprocessor') or {}).get('test_cfg'):
        yield 'padding_not_cropped', "mmdeploy's wrapper does not crop the padding of the data preprocessor's test_cfg"
    cap = (options.get('post_processing') or {}).get('pre_top_k', 0)
    if 0 < cap < test_cfg.get('nms_pre', 0):
        yield 'pre_top_k', f'the export sends {cap} boxes into NMS, where nms_pre is {test_cfg["nms_pre"]}'


def _steps(pipeline: Any) -> Iterator[Mapping[str, Any]]:
    for step in pipeline or ():
        if isinstance(step, Mapping) and 'type' in step:
            yield step
            yield from _steps(step.get('transforms'))


def _loses_ratio(step: Mapping[str, Any], deployment: Deployment) -> bool:
    if deployment.codebase in ('mmpose', 'mmpretrain'):  # Their pipelines are left as they are.
        return False
    if deployment.is_detector:
        return step['type'] == 'Resize' and bool(step.get('keep_ratio'))
    name = step_name(step)
    return name == 'ShortScaleAspectJitter' or (name == 'Resize' and bool(step.get('keep_ratio')))
