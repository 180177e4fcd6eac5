"""What such a cause may look at, and what it offers to the search."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from mmdeploy_parity.explain.causes.base import Cause, NoRepair, Repair
from mmdeploy_parity.explain.causes.detector import LadderStepName
from mmdeploy_parity.models.codebase import Codebase, step_name
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.models.preprocessing import Steps
from mmdeploy_parity.models.reference import Imitation

# What does the pre- and post-processing around the converted model.
Host = Literal['wrapper', 'sdk', 'application']


@dataclass(frozen=True)
class ExportedModel:
    """A PyTorch model, the way it is deployed, and what runs it.

    Attributes:
        pipeline: The content of the SDK's ``pipeline.json``, if that is the host.
        onnx_file: The export, once there is one.
    """

    codebase: Codebase
    model: Any
    host: Host = 'wrapper'
    pipeline: Any = None
    onnx_file: Path | None = None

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


@dataclass(frozen=True, eq=False)
class Suspect:
    """One way in which a cause may be at work.

    Attributes:
        group: Suspects that share one exclude each other.
    """

    cause: Cause
    where: str
    imitation: Imitation
    group: str


class CodebaseCause(Cause, ABC):
    """A cause that is proven by making the codebase's own inference behave as the deployed model does.

    Attributes:
        heading: Its group in the manual.
        hosts: Those that can have it.
        step: The step between PyTorch and the converted model that it belongs to.
    """

    family = 'imitated'
    heading: ClassVar[str] = 'Segmentation, pose and classification'
    hosts: ClassVar[tuple[Host, ...]] = ('wrapper', 'sdk', 'application')
    step: ClassVar[LadderStepName] = 'rewritten functions'

    @abstractmethod
    def locate(self, export: ExportedModel) -> str | None:
        """Return the place at which the cause acts, or None if it cannot apply to this export."""

    @abstractmethod
    def imitations(self, export: ExportedModel) -> list[Imitation]:
        """Return the changes of which one gives the reference this behaviour, the likeliest first."""

    def foretell(self, export: ExportedModel) -> str | None:
        """Return a warning if the configs alone show that the export will ignore a setting."""
        return None

    def remedy(self, export: ExportedModel) -> Repair | NoRepair:
        """Return the config changes that rid a conversion of this cause."""
        return NoRepair(self.advice)

    def mend(self, export: ExportedModel) -> str | None:
        """Edit the SDK's pipeline so that it is rid of this cause, and return the change in words."""
        return None

    def suspects(self, export: ExportedModel) -> list[Suspect]:
        where = self.locate(export) if export.host in self.hosts else None
        return [Suspect(self, where, imitation, self.id) for imitation in self.imitations(export)] if where else []


class SdkOnlyCause(CodebaseCause):
    heading = "mmdeploy's SDK: segmentation, pose and classification"
    source = "mmdeploy's C++ SDK"
    hosts = ('sdk',)


class MendedInPipeline(SdkOnlyCause):
    advice = 'Run with --fix, which edits pipeline.json.'

    def remedy(self, export: ExportedModel) -> Repair | NoRepair:
        return Repair()


def restoring(export: ExportedModel, price: str, changes: Mapping[str, Any]) -> Repair:
    """Return changes of the deploy config that need this package's rewriters for the codebase."""
    imports = (export.deployment.deploy_cfg.get('custom_imports') or {}).get('imports') or []
    imports = [imports] if isinstance(imports, str) else list(imports)
    imports.append(export.codebase.repair_module)
    custom_imports = dict(imports=list(dict.fromkeys(imports)), allow_failed_imports=True)
    return Repair({**changes, 'custom_imports': custom_imports}, price=price)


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
