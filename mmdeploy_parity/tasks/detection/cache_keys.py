"""The keys under which a detector's results are cached. Where a key cannot cover everything, there is none."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from mmengine import Config

from mmdeploy_parity.check.interfaces import ConvertedModel
from mmdeploy_parity.errors import log_error
from mmdeploy_parity.models.reference import Imitation, ReferenceDetector
from mmdeploy_parity.models.wrapped import ReferenceModel
from mmdeploy_parity.tasks.deployed import Subject
from mmdeploy_parity.tasks.detection import fingerprint


class CacheKeys:
    """Each method returns None if the outputs must not be cached."""

    def __init__(self, subject: Subject, reference: ReferenceDetector | ReferenceModel):
        self._subject = subject
        self._reference = reference

    def reference(self, imitations: Sequence[Imitation]) -> str | None:
        if self._base is None:
            return None
        steps = self._reference.steps(imitations)
        # What an imitation does is read from the deploy config.
        imitated = ([imitation.id for imitation in imitations], self._deploy_settings) if imitations else None
        return fingerprint.digest_of('reference', self._base, steps, list(fingerprint.named_files(steps)), imitated)

    def converted(self, model: ConvertedModel) -> str | None:
        identity = self._base and model.fingerprint(self._subject.run.digest)
        if not identity:
            return None
        named_files = list(fingerprint.named_files(self._subject.deployment.model_cfg.test_pipeline))
        return fingerprint.digest_of(
            model.runtime, model.precision, identity, self._base, self._deploy_settings, named_files
        )

    def sample(self, path: Path, digest: str) -> str:
        """Return an image's key within a model's. A loader of the user's may also read what lies beside the file."""
        return digest if self._loads_only_the_file else fingerprint.digest_of(digest, str(path))

    @cached_property
    def _loads_only_the_file(self) -> bool:
        pipelines = self._reference.steps(), self._subject.deployment.model_cfg.test_pipeline
        return all(str(steps[0]['type']).endswith('LoadImageFromFile') for steps in pipelines)

    @cached_property
    def _deploy_settings(self) -> dict[str, Any]:
        settings = self._subject.deployment.deploy_cfg.to_dict()
        return {key: value for key, value in settings.items() if key != 'parity_config'}

    @cached_property
    def _base(self) -> str | None:
        subject = self._subject
        if not subject.settings.cache:
            return None
        deployment, model = subject.deployment, subject.model.module
        modules = {base.__module__ for kind in set(map(type, model.modules())) for base in kind.__mro__}
        modules.update(_custom_imports(deployment.model_cfg), _custom_imports(deployment.deploy_cfg))
        try:
            return fingerprint.digest_of(
                fingerprint.weights_digest(model),
                deployment.model_cfg.to_dict(),
                list(fingerprint.named_files(deployment.model_cfg.model)),
                fingerprint.code_digest(modules),
                fingerprint.environment(deployment.device),
            )
        except Exception as error:  # Source that has changed or cannot be read, or tensors of an unusual kind.
            log_error(error)
            return None


def _custom_imports(config: Config) -> list[str]:
    names = (config.get('custom_imports') or {}).get('imports') or []
    return [names] if isinstance(names, str) else list(names)
