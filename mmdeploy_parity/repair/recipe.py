"""The repairs chosen so far, as changes to the two configs."""

from __future__ import annotations

import pprint
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from mmengine import Config

from mmdeploy_parity.explain.causes.base import NoRepair, Repair
from mmdeploy_parity.explain.causes.catalogue import find_cause
from mmdeploy_parity.explain.causes.export import ExportedDetector
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.results.report import ConfigChange
from mmdeploy_parity.store.owner import OwnedFolder
from mmdeploy_parity.upstream.mmdeploy_fixes import private_copy

CONFIG_NAMES = ('deploy_cfg.py', 'model_cfg.py')

_FAITHFUL_MODULE = 'mmdeploy_parity.repair.faithful'
_NEED_REWRITERS = {'codebase_config.faithful', 'codebase_config.standard_deform_conv'}


@dataclass
class Recipe:
    """How the repaired conversion differs from the user's.

    Attributes:
        causes: The causes that it is meant to be rid of.
        reasons: Why it cannot be rid of others, by id.
        calibration: ``stock`` leaves int8 calibration alone. ``own pipeline`` passes its images through the model's
            pipeline, and ``with samples`` adds some of the test images.
    """

    deploy_cfg: dict[str, Any] = field(default_factory=dict)
    model_cfg: dict[str, Any] = field(default_factory=dict)
    causes: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    prices: list[str] = field(default_factory=list)
    calibration: Literal['stock', 'own pipeline', 'with samples'] = 'stock'

    def add(self, cause_id: str, repair: Repair | NoRepair) -> bool:
        """Take a repair on, and return whether that is news."""
        if isinstance(repair, NoRepair):
            self.reasons[cause_id] = repair.reason
            return False
        before = (dict(self.deploy_cfg), dict(self.model_cfg), len(self.causes))
        self.deploy_cfg.update(repair.deploy_cfg)
        self.model_cfg.update(repair.model_cfg)
        if repair.price and repair.price not in self.prices:
            self.prices.append(repair.price)
        if cause_id not in self.causes:
            self.causes.append(cause_id)
        return before != (self.deploy_cfg, self.model_cfg, len(self.causes))

    def extend(self, proven: Iterable[str], export: ExportedDetector, known: Mapping[str, Repair | NoRepair]) -> bool:
        """Add the repair of each proven cause of a conversion. Return whether another conversion is worth a try.

        Args:
            known: The repairs that the task has for its own causes.
        """
        repairs = {cause_id: known.get(cause_id) or find_cause(cause_id).repair(export) for cause_id in proven}
        needs = {repair.calibration for repair in repairs.values() if isinstance(repair, Repair)}
        calibration = self.calibration
        # Where either would do, correcting the calibration comes before spending test images on it.
        if 'corrected' in needs and calibration == 'stock':
            self.calibration = 'own pipeline'
        elif needs - {None}:
            self.calibration = 'with samples'
        news = [self.add(cause_id, repair) for cause_id, repair in repairs.items()]
        return any(news) or self.calibration != calibration

    def write(self, deployment: Deployment, folder: OwnedFolder) -> tuple[Path, Path]:
        """Save the two repaired configs, complete in themselves."""
        deploy_changes = dict(self.deploy_cfg)
        if deploy_changes.keys() & _NEED_REWRITERS:
            imports = (deployment.deploy_cfg.get('custom_imports') or {}).get('imports') or []
            imports = [imports] if isinstance(imports, str) else list(imports)
            # Only exporting needs the rewriters, so the config also serves a machine that just runs the model.
            deploy_changes['custom_imports'] = dict(
                imports=list(dict.fromkeys([*imports, _FAITHFUL_MODULE])), allow_failed_imports=True
            )
        return (
            folder.write_text(CONFIG_NAMES[0], _changed(deployment.deploy_cfg, deploy_changes)),
            folder.write_text(CONFIG_NAMES[1], _changed(deployment.model_cfg, self.model_cfg)),
        )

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


def _changed(config: Config, changes: Mapping[str, Any]) -> str:
    config = private_copy(config)
    for key, value in changes.items():
        *parents, name = key.split('.')
        node = config
        for parent in parents:
            node.setdefault(parent, {})  # What it returns is not the copy that a config keeps.
            node = node[parent]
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
