"""The keys under which a job's outputs are cached. Where a key cannot cover everything, there is none."""

from __future__ import annotations

import mmap
import traceback
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmengine import Config

from mmdeploy_parity.files import absolute
from mmdeploy_parity.runners.reference import Imitation
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import RUNTIME
from mmdeploy_parity.stages.base import ONNX_RUNTIME, ConvertedModel
from mmdeploy_parity.tasks.detection import fingerprint

if TYPE_CHECKING:
    from mmdeploy_parity.stages.job import Job

# The key, in protobuf's encoding, by which an ONNX tensor names the file that holds its values.
_EXTERNAL_DATA = b'\n\x08location\x12'


class CacheKeys:
    """Each method returns None if the outputs must not be cached."""

    def __init__(self, job: Job):
        self._job = job

    def reference(self, imitations: Sequence[Imitation]) -> str | None:
        if self._base is None:
            return None
        steps = self._job.reference.steps(imitations)
        # What an imitation does is read from the deploy config.
        imitated = ([imitation.id for imitation in imitations], self._deploy_settings) if imitations else None
        return fingerprint.digest_of('reference', self._base, steps, list(fingerprint.named_files(steps)), imitated)

    def converted(self, model: ConvertedModel) -> str | None:
        build = model.simulator.build if model.simulator and model.runtime == RUNTIME else None
        # Two exports of one RKNN build differ in their bytes, so it is known by what it is built from.
        files = [build.onnx_file, *(file for row in build.calibration for file in row)] if build else model.files
        known_runtime = build or model.runtime in (ONNX_RUNTIME, self._job.deployment.backend)
        if self._base is None or not known_runtime or not files or not all(map(_is_self_contained, files)):
            return None
        return fingerprint.digest_of(
            (model.runtime, model.precision, model.host_normalises),
            self._base,
            self._deploy_settings,
            list(fingerprint.named_files(self._job.deployment.model_cfg.test_pipeline)),
            [self._job.run.digest(file) for file in files],
            build and (build.model_dump(exclude={'onnx_file', 'calibration'}), self._other_toolkit()),
        )

    def sample(self, path: Path, digest: str) -> str:
        """Return an image's key within a model's. A loader of the user's may also read what lies beside the file."""
        return digest if self._loads_only_the_file else fingerprint.digest_of(digest, str(path))

    @cached_property
    def _loads_only_the_file(self) -> bool:
        pipelines = self._job.reference.steps(), self._job.deployment.model_cfg.test_pipeline
        return all(str(steps[0]['type']).endswith('LoadImageFromFile') for steps in pipelines)

    @cached_property
    def _deploy_settings(self) -> dict[str, Any]:
        settings = self._job.deployment.deploy_cfg.to_dict()
        return {key: value for key, value in settings.items() if key != 'parity_config'}

    @cached_property
    def _base(self) -> str | None:
        job = self._job
        if not job.settings.cache:
            return None
        deployment, model = job.deployment, job.model.module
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
        except Exception:  # Source that has changed or cannot be read, or tensors of an unusual kind.
            traceback.print_exc()
            return None

    def _other_toolkit(self) -> list[str]:
        python = self._job.settings.rknn_python
        prefix = absolute(python).parent.parent if python else None
        return sorted(map(str, prefix.glob('lib/python*/site-packages/*-info'))) if prefix else []


def _custom_imports(config: Config) -> list[str]:
    names = (config.get('custom_imports') or {}).get('imports') or []
    return [names] if isinstance(names, str) else list(names)


def _is_self_contained(file: Path) -> bool:
    if not file.is_file():
        return False
    if file.suffix.lower() != '.onnx':
        return True
    with open(file, 'rb') as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(_EXTERNAL_DATA) < 0
