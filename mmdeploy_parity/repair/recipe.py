"""The repairs chosen so far, as changes to the two configs."""

from __future__ import annotations

import pprint
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from mmengine import Config

from mmdeploy_parity.explain.causes.detector import DetectorCause, NoRepair, Repair, faithful_repair
from mmdeploy_parity.explain.causes.export import ExportedDetector
from mmdeploy_parity.files import write_text
from mmdeploy_parity.registry import CAUSES
from mmdeploy_parity.results.report import ConfigChange
from mmdeploy_parity.runners.deployment import Deployment
from mmdeploy_parity.upstream.mmdeploy_fixes import private_copy

_FAITHFUL_MODULE = 'mmdeploy_parity.repair.faithful'
# A fresh export has none of these, unless the exporter itself is at fault. The recheck tells.
_MENDED_BY_EXPORTING = ('checkpoint_mismatch', 'operator_mismatch', 'output_order')
_WRONG_CALIBRATION = ('calibration_channel_order', 'calibration_range_mismatch')
_TOO_LITTLE_CALIBRATION = 'calibration_too_small'


@dataclass
class Recipe:
    """How the repaired conversion differs from the user's.

    Attributes:
        causes: The causes that it is meant to be rid of.
        reasons: Why it cannot be rid of others, by id.
        calibration: ``stock`` leaves int8 calibration alone. ``own pipeline`` passes its images through the model's
            pipeline, and ``with samples`` adds some of the test images. ``saved`` data is in place already.
    """

    deploy_cfg: dict[str, Any] = field(default_factory=dict)
    model_cfg: dict[str, Any] = field(default_factory=dict)
    causes: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    calibration: Literal['stock', 'own pipeline', 'with samples', 'saved'] = 'stock'

    def add(self, cause_id: str, repair: Repair | NoRepair) -> bool:
        """Take a repair on, and return whether that is news."""
        if isinstance(repair, NoRepair):
            self.reasons[cause_id] = repair.reason
            return False
        before = (dict(self.deploy_cfg), dict(self.model_cfg), len(self.causes))
        self.deploy_cfg.update(repair.deploy_cfg)
        self.model_cfg.update(repair.model_cfg)
        self.causes = list(dict.fromkeys([*self.causes, cause_id]))
        return before != (self.deploy_cfg, self.model_cfg, len(self.causes))

    def extend(self, proven: Iterable[str], export: ExportedDetector) -> bool:
        """Add the repair of each proven cause of a conversion. Return whether another conversion is worth a try."""
        proven = list(proven)
        # Where either would do, correcting the calibration comes before spending test images on it.
        corrects = self.calibration == 'stock' and any(cause_id in _WRONG_CALIBRATION for cause_id in proven)
        news = []
        for cause_id in proven:
            if cause_id in _WRONG_CALIBRATION or cause_id == _TOO_LITTLE_CALIBRATION:
                wanted: Any = 'own pipeline' if corrects else 'with samples'
                news += [self.add(cause_id, Repair()), self.calibration != wanted]
                self.calibration = wanted
            else:
                news.append(self.add(cause_id, _repair_of(cause_id, export)))
        return any(news)

    def write(self, deployment: Deployment, folder: Path) -> tuple[Path, Path]:
        """Save the two repaired configs, complete in themselves."""
        deploy_changes = dict(self.deploy_cfg)
        if deploy_changes.get('codebase_config.faithful'):
            imports = (deployment.deploy_cfg.get('custom_imports') or {}).get('imports') or []
            imports = [imports] if isinstance(imports, str) else list(imports)
            # Only exporting needs the rewriters, so the config also serves a machine that just runs the model.
            deploy_changes['custom_imports'] = dict(
                imports=list(dict.fromkeys([*imports, _FAITHFUL_MODULE])), allow_failed_imports=True
            )
        files = folder / 'deploy_cfg.py', folder / 'model_cfg.py'
        write_text(files[0], _changed(deployment.deploy_cfg, deploy_changes))
        write_text(files[1], _changed(deployment.model_cfg, self.model_cfg))
        return files

    def changes(self, deployment: Deployment) -> list[ConfigChange]:
        found = []
        for file, config, changes in (
            ('deploy config', deployment.deploy_cfg, self.deploy_cfg),
            ('model config', deployment.model_cfg, self.model_cfg),
        ):
            for key, value in changes.items():
                before, after = _source(_lookup(config, key)), _source(value)
                if before != after:
                    found.append(ConfigChange(file=file, key=key, before=before, after=after))
        return found


def _repair_of(cause_id: str, export: ExportedDetector) -> Repair | NoRepair:
    cause = CAUSES.module_dict[cause_id]()
    deploy_cfg = export.deployment.deploy_cfg
    if isinstance(cause, DetectorCause):
        return cause.repair(export)
    if cause_id in _MENDED_BY_EXPORTING:
        return Repair()
    if cause_id == 'sigmoid_tail':
        return faithful_repair(export, export.head('RPNHead'))
    if cause_id == 'batch_crosstalk' and isinstance(export.deployment.ir_config.get('dynamic_axes'), Mapping):
        axes = export.deployment.ir_config['dynamic_axes']
        single = {name: {axis: label for axis, label in named.items() if axis} for name, named in axes.items()}
        return Repair({f'{"ir_config" if "ir_config" in deploy_cfg else "onnx_config"}.dynamic_axes': single})
    common = deploy_cfg.backend_config.get('common_config') or {}
    if cause_id.startswith('input_') and {'mean_values', 'std_values'} & common.keys():
        # Without them, mmdeploy puts the model's own mean and std where they belong.
        kept = {key: value for key, value in common.items() if key not in ('mean_values', 'std_values')}
        return Repair({'backend_config.common_config': kept})
    return NoRepair(cause.advice or 'No repair for it is known.')


def _changed(config: Config, changes: Mapping[str, Any]) -> str:
    config = private_copy(config)
    for key, value in changes.items():
        *parents, name = key.split('.')
        node = config
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    # Config.pretty_text writes a string with a backslash or a quote so that it reads back as another.
    return ''.join(f'{key} = {_source(value)}\n' for key, value in config.to_dict().items())


def _lookup(config: Any, key: str) -> Any:
    for part in key.split('.'):
        config = config.get(part) if config is not None else None
    return config


def _source(value: Any) -> str:
    plain = Config(dict(value=value)).to_dict()['value']
    return pprint.pformat(plain, width=110, sort_dicts=False)
