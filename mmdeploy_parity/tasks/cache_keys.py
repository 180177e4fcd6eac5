"""The keys under which the results of a model with mmdeploy configs are cached."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from mmdeploy_parity.check.interfaces import CacheKeys, ConvertedModel
from mmdeploy_parity.errors import log_error
from mmdeploy_parity.models.reference import Imitation, ReferenceModel
from mmdeploy_parity.samples.images import ImageSample, UnreadableImageError
from mmdeploy_parity.store.samples import StoredSample
from mmdeploy_parity.tasks import fingerprint
from mmdeploy_parity.tasks.deployed import Subject
from mmdeploy_parity.upstream.config_files import custom_imports


class ContentKeys(CacheKeys):
    """Digests all that a result depends on. A key is None if the result must not be cached.

    Args:
        start: Returns what the test pipeline is given for a sample, where that is more than the image's path.
    """

    def __init__(self, subject: Subject, reference: ReferenceModel, start: Callable[[ImageSample], dict] | None):
        self._subject = subject
        self._reference = reference
        self._start = start
        self._digests: dict[Path, str] = {}

    def identify(self, sample: ImageSample) -> StoredSample:
        if sample.path not in self._digests:
            try:
                self._digests[sample.path] = self._subject.run.digest(sample.path)
            except OSError as error:
                raise UnreadableImageError(sample.path, error.strerror or 'not readable') from None
        return StoredSample(str(sample.path), self._digests[sample.path])

    def of_sample(self, sample: ImageSample) -> str:
        """Digest an image. Its path counts too under a user's loader, which may read what lies beside the file."""
        content = self.identify(sample).sha256
        given = self._start(sample) if self._start else {}
        path = None if self._loads_only_the_file else str(sample.path)
        return fingerprint.digest_of(content, {**given, 'img_path': path})

    def of_reference(self, imitations: Sequence[Imitation], host: object) -> str | None:
        """Digest the reference. Imitations read the deploy config and ``host``, so with any, those count too."""
        if self._base is None:
            return None
        steps = self._reference.steps(imitations)
        imitated = ([imitation.id for imitation in imitations], self._deploy_settings, host) if imitations else None
        return fingerprint.digest_of('reference', self._base, steps, list(fingerprint.named_files(steps)), imitated)

    def of_model(self, model: ConvertedModel) -> str | None:
        identity = self._base and model.fingerprint(self._subject.run.digest)
        if not identity:
            return None
        named_files = list(fingerprint.named_files(self._subject.deployment.model_cfg.test_pipeline))
        return fingerprint.digest_of(
            model.runtime, model.precision, identity, self._base, self._deploy_settings, named_files
        )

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
        modules.update(custom_imports(deployment.model_cfg), custom_imports(deployment.deploy_cfg))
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
