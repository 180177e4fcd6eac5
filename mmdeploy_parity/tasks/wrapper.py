"""What the tasks share that compare a codebase's own inference with a converted model in mmdeploy's wrapper."""

from __future__ import annotations

import tempfile
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from mmdeploy_parity.check.interfaces import Evidence, Runner
from mmdeploy_parity.compare.comparator import P
from mmdeploy_parity.explain.causes.imitated import ImitatedCause, Suspect
from mmdeploy_parity.models.engine import Arrays, Engine
from mmdeploy_parity.models.host import input_arrays
from mmdeploy_parity.models.preprocessing import Pipelines
from mmdeploy_parity.models.reference import Imitation, ReferenceModel
from mmdeploy_parity.results.explanation import Finding
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.store.cache import Receipt
from mmdeploy_parity.tasks.cache_keys import ContentKeys
from mmdeploy_parity.tasks.deployed import DeployedTask, Subject
from mmdeploy_parity.tasks.fingerprint import digest_of


class WrapperTask(DeployedTask[P]):
    """A task whose reference runs the model's own test pipeline, and imitates the accepted causes.

    Args:
        start: Returns what the test pipeline is given for a sample, where that is more than the image's path.

    Attributes:
        export: What its causes may look at.
        causes: The causes that the model may have, in the order in which their imitations are applied.
    """

    has_own_pipeline = True
    has_ladder = True

    export: Any
    causes: Sequence[ImitatedCause]
    _reference: ReferenceModel[P]

    def __init__(self, subject: Subject, start: Callable[[ImageSample], dict] | None = None):
        super().__init__(subject)
        self._start = start
        self._pipelines = Pipelines(start)

    @abstractmethod
    def _open_wrapper(self, *, normalises: bool) -> Any:
        """Return a `DeployedDetector` or a `WrappedModel`."""

    @cached_property
    def output_names(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._wrapper.host.onnx_output_names

    @cached_property
    def cache_keys(self) -> ContentKeys:  # type: ignore[override]
        return ContentKeys(self.subject, self._reference, self._start)

    def reference(self) -> Runner[P]:
        return self._reference_with([suspect.imitation for suspect in self._accepted()])

    def plain_reference(self) -> Runner[P]:
        return self._reference_with([])

    def imitated(self) -> list[Finding]:
        return [suspect.cause.finding('accepted', suspect.where) for suspect in self._accepted()]

    def feed(self, sample: ImageSample) -> Arrays:
        return input_arrays(self._wrapper.preprocess(sample)['inputs'])

    def raw_feed(self, sample: ImageSample) -> Arrays:
        return input_arrays(self._unnormalised.preprocess(sample)['inputs'])

    def decode(self, sample: ImageSample, outputs: Arrays) -> P:
        return self.predict(sample, lambda _: list(outputs))

    def predict(self, sample: ImageSample, engine: Engine) -> P:
        return self._wrapper.run(sample, engine)

    def receipt(self, evidence: Evidence[P], check: str) -> Receipt:
        """Return the receipt of a further check. Only an export has one: no key covers another backend's drivers."""
        model = evidence.converted.model
        keys = self.reference().cache_key, self.cache_keys.of_model(model) if model.is_onnx_export else None
        if not all(keys):
            return Receipt(None)
        images = [*filter(None, [self.subject.export_image]), *evidence.samples]
        contents = [(image.name, self.cache_keys.of_sample(image)) for image in images]
        return Receipt(digest_of(check, keys, contents, repr(evidence.comparator.criteria)))

    @cached_property
    def scratch(self) -> tempfile.TemporaryDirectory:
        """Holds the images that a probe makes, which a later search reads."""
        scratch = tempfile.TemporaryDirectory(prefix='mmdeploy_parity_')
        self.subject.run.cleanup.enter_context(scratch)
        return scratch

    def not_checked(self, evidence: Evidence[P]) -> list[str]:
        if evidence.converted.model.processes_images:
            return []
        return ["Your own program's pre- and post-processing: mmdeploy's Python wrapper did both."]

    @property
    def _host_settings(self) -> object:
        """What the imitations read beside the configs."""
        return None

    def _warn_of_ignored_settings(self) -> None:
        for cause in self.causes:
            is_open = cause.id not in self.subject.settings.accept and cause.applies(self.export)
            if is_open and (warning := cause.config_warning(self.export)):
                self.subject.run.notice(f'{cause.id}: {warning}.')

    def _accepted(self) -> list[Suspect]:
        accepted = (cause for cause in self.causes if cause.id in self.subject.settings.accept)
        return [suspect for cause in accepted for suspect in cause.suspects(self.export)[:1]]

    def _reference_with(self, imitations: Sequence[Imitation]) -> Runner[P]:
        key = self.cache_keys.of_reference(imitations, self._host_settings)
        return Runner(lambda sample: self._reference.run(sample, imitations), cache_key=key, is_reference=True)

    @cached_property
    def _wrapper(self) -> Any:
        return self._open_wrapper(normalises=True)

    @cached_property
    def _unnormalised(self) -> Any:
        return self._open_wrapper(normalises=False)
