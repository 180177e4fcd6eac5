"""The base of the causes of segmentors, pose estimators and classifiers, and what such a cause may look at."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from mmdeploy_parity.explain.causes.base import NoRepair, Repair
from mmdeploy_parity.explain.causes.imitated import ImitatedCause
from mmdeploy_parity.models.codebase import Codebase, step_name
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.preprocessing import Steps
from mmdeploy_parity.models.reference import Imitation
from mmdeploy_parity.upstream.config_files import custom_imports

# What does the pre- and post-processing around the converted model.
Host = Literal['wrapper', 'sdk', 'application']


@dataclass(frozen=True)
class ExportedModel:
    """A PyTorch model, the way it is deployed, and what runs it.

    Attributes:
        pipeline: The content of the SDK's ``pipeline.json``, if that is the host.
        onnx_file: The export, once there is one.
        largest_input: Returns the least width and height that hold what the model's own pipeline makes of each sample.
    """

    codebase: Codebase
    model: Any
    host: Host = 'wrapper'
    pipeline: Any = None
    onnx_file: Path | None = None
    largest_input: Callable[[], tuple[int, int]] | None = None

    @property
    def deployment(self) -> Deployment:
        return self.codebase.deployment

    @property
    def options(self) -> Mapping[str, Any]:
        return self.deployment.deploy_cfg.codebase_config

    def restores(self, name: str) -> bool:
        """Whether the deploy config has a repair of this package's switched on."""
        return bool((self.options.get('restore') or {}).get(name))

    def step(self, *names: str) -> dict[str, Any]:
        """Return the first step of one of these kinds in the deployed pipeline. It is empty if there is none."""
        steps = self.codebase.fit_steps(self.codebase.wrapper_steps())
        return next((step for step in steps if step_name(step) in names), {})

    def sdk_step(self, name: str) -> dict[str, Any]:
        steps = self.pipeline['pipeline']['tasks'][0]['transforms']
        return next((step for step in steps if step['type'] == name), {})

    @property
    def sdk_params(self) -> dict[str, Any]:
        return self.pipeline['pipeline']['tasks'][-1].setdefault('params', {})


class CodebaseCause(ImitatedCause):
    """A cause that may depend on what runs the model, and that an edit of the SDK's pipeline may remove.

    Attributes:
        heading: Its group in the manual.
        hosts: The hosts that can have it.
    """

    heading: ClassVar[str] = 'Segmentation, pose and classification'
    hosts: ClassVar[tuple[Host, ...]] = ('wrapper', 'sdk', 'application')

    def applies(self, export: ExportedModel) -> bool:
        return export.host in self.hosts and super().applies(export)

    def mend(self, export: ExportedModel) -> str | None:
        """Edit the SDK's pipeline so that it is rid of this cause, and return the change in words."""
        return None


class SdkOnlyCause(CodebaseCause):
    heading = "mmdeploy's SDK: segmentation, pose and classification"
    source = "mmdeploy's C++ SDK"
    hosts = ('sdk',)


class MendedInPipeline(SdkOnlyCause):
    advice = 'Run with --fix, which edits pipeline.json.'

    def repair(self, export: ExportedModel) -> Repair | NoRepair:
        return Repair()


def restoring(export: ExportedModel, price: str, changes: Mapping[str, Any]) -> Repair:
    """Return changes of the deploy config that need this package's rewriters for the codebase."""
    imports = dict.fromkeys([*custom_imports(export.deployment.deploy_cfg), export.codebase.repair_module])
    return Repair({**changes, 'custom_imports': dict(imports=list(imports), allow_failed_imports=True)}, price=price)


def any_size(export: ExportedModel, *, outputs_too: bool) -> dict[str, Any]:
    """Return the changes of the deploy config with which the file takes any height and width."""
    config, section = export.deployment.ir_config, export.deployment.ir_section
    given = config.get('dynamic_axes')
    axes = {name: dict(named) for name, named in given.items()} if isinstance(given, Mapping) else {}
    for name in [*config['input_names'], *(config['output_names'] if outputs_too else ())]:
        axes[name] = {**axes.get(name, {}), 2: 'height', 3: 'width'}
    return {f'{section}.input_shape': None, f'{section}.dynamic_axes': axes}


def editing(cause_id: str, names: tuple[str, ...], edit: Callable[[Any], Any]) -> Imitation:
    """Return the imitation that puts ``edit(step)`` in the place of each step of these kinds."""

    def edit_steps(steps: Steps) -> Steps:
        return [edit(step) if step_name(step) in names else step for step in steps]

    return Imitation(cause_id, edit_steps=edit_steps)
