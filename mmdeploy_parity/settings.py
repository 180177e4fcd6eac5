"""What a user can set: ``parity_config`` and the tolerances."""

from __future__ import annotations

from collections.abc import Mapping, ValuesView
from pathlib import Path
from typing import Annotated, Any, Literal, Optional, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from mmdeploy_parity.default_limits import DEFAULT_LIMITS, STRICT_LIMITS, TASK_LIMITS
from mmdeploy_parity.errors import InputError, suggest
from mmdeploy_parity.toolkit_environment import installed_toolkit_python

Step = Literal['torch2onnx', 'onnx2rknn', 'to_backend']
Precision = Literal['fp32', 'fp16', 'int8']

Fraction = Annotated[float, Field(ge=0, le=1)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, (str, Path)) else value)
OrInstalledToolkit = AfterValidator(lambda python: python or installed_toolkit_python())

DEFAULT_EXPLAIN_SECONDS = 300

_MAX_DEPTH = 64
_MAX_VALUES = 10_000_000


class Settings(BaseModel):
    """Immutable settings that refuse a misspelt key, which would otherwise be silently ignored."""

    model_config = ConfigDict(extra='forbid', frozen=True, protected_namespaces=())

    @model_validator(mode='before')
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and cls.model_config.get('extra') == 'forbid':
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(f'there is no setting {key!r}. {suggest(str(key), cls.model_fields)}')
        return values


SettingsT = TypeVar('SettingsT', bound=BaseModel)


def require_shallow(values: object, name: str) -> None:
    """Refuse settings that nest, or refer to themselves, so far that reading them would never end."""
    level: list[Any] = [values]
    count = 0
    for _ in range(_MAX_DEPTH):
        containers = [value.values() if isinstance(value, Mapping) else value for value in level]
        containers = [one for one in containers if isinstance(one, (list, tuple, ValuesView))]
        count += sum(map(len, containers))
        if not containers:
            return
        if count > _MAX_VALUES:
            break
        level = [value for container in containers for value in container]
    raise InputError(f'{name} is nested too deeply to be settings. Check that it is the right file.')


def parse_settings(kind: type[SettingsT], values: object, name: str) -> SettingsT:
    """Validate ``values``. An error names the setting by its path under ``name``."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        path = ''.join(f'[{part}]' if isinstance(part, int) else f'.{part}' for part in first['loc'])
        if first['type'] == 'value_error':
            problem = first['msg'].removeprefix('Value error, ')
        elif first['type'] == 'missing':
            problem = 'this setting is required.'
        else:
            problem = f'{first["msg"]}, not {first["input"]!r}.'
        raise InputError(f'{name}{path}: {problem}') from None


class Tolerance(Settings):
    """When a converted model counts as the same model. `for_precision` gives the defaults.

    The first six fields are the strict rules. Without ``max_loss`` they decide on detections, and without
    ``max_pooled_l2`` on tensors, as in a run that was stored without those fields.
    """

    max_shift_px: Optional[NonNegative] = 0.5
    min_iou: Optional[Fraction] = None
    max_score_delta: Fraction = 0.001
    min_mask_iou: Fraction = 0.99
    min_share: Fraction = 1.0
    max_relative_l2: NonNegative = 1e-4

    max_borderline: Optional[Fraction] = None
    max_loss: Optional[Fraction] = None
    max_box_bias: Optional[NonNegative] = None
    max_score_bias: Optional[Fraction] = None
    min_mean_iou: Optional[Fraction] = None
    max_drift: Optional[NonNegative] = None
    max_pooled_l2: Optional[NonNegative] = None
    max_signal_error: Optional[NonNegative] = None
    max_accepted_loss: Fraction = 0.5
    undecided_factor: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 1.0

    @model_validator(mode='after')
    def _needs_a_box_rule(self) -> Tolerance:
        if self.max_shift_px is None and self.min_iou is None:
            raise ValueError('set max_shift_px or min_iou; with neither, any two boxes would agree.')
        return self

    @classmethod
    def for_precision(
        cls, precision: Precision, overrides: Optional[Tolerance] = None, *, task: Optional[str] = None
    ) -> Tolerance:
        """Return the defaults of a precision and a task, with the fields that ``overrides`` was given."""
        of_task = TASK_LIMITS.get(task or '', {}).get(precision, {})
        return cls(**{**DEFAULT_LIMITS[precision], **of_task}).changed(overrides)

    @classmethod
    def for_results(cls, precision: Precision, overrides: Optional[Tolerance], task: str) -> Tolerance:
        """Likewise for final results in the original image, where the strict rules decide at fp32."""
        if precision != 'fp32':
            return cls.for_precision(precision, overrides, task=task)
        return cls(**{**DEFAULT_LIMITS[precision], **STRICT_LIMITS.get(task, {})}).changed(overrides)

    def changed(self, overrides: Optional[Tolerance]) -> Tolerance:
        """Return a copy with the fields that ``overrides`` was given. Whoever sets a strict limit is judged by it."""
        changes = overrides.model_dump(exclude_unset=True) if overrides else {}
        if changes.keys() & {'max_shift_px', 'min_iou'}:
            # Whoever asks for an IoU does not expect the default shift to apply as well.
            changes = {'max_shift_px': None, 'min_iou': None, **changes}
        if changes.keys() & {'min_iou', 'max_score_delta', 'min_mask_iou', 'min_share'}:
            changes = {'max_loss': None, **changes}
        if 'max_relative_l2' in changes:
            changes = {'max_pooled_l2': None, **changes}
        return self.model_copy(update=changes)


class StageSettings(Settings):
    """One entry of ``parity_config.stages``. Further keys go to the stage's constructor."""

    model_config = ConfigDict(extra='allow')

    type: str
    after: Step
    tolerance: Optional[Tolerance] = None


class ParitySettings(Settings):
    """``parity_config`` in a deploy config."""

    images: Annotated[list[Path], OneOrMany] = []
    test_dataloader: bool = False
    image_root: Optional[Path] = None
    subset: Optional[Annotated[int, Field(ge=1)]] = None
    seed: int = 0
    max_map_drop: Optional[Fraction] = None
    cache: bool = True
    accept: Annotated[list[str], OneOrMany] = []
    max_accepted_loss: Optional[Fraction] = None
    verbose: bool = False
    stages: Optional[Annotated[list[StageSettings], Field(min_length=1)]] = None
    score_threshold: Fraction = 0.3
    explain: bool = True
    explain_seconds: Optional[Annotated[float, Field(ge=0)]] = None
    app: Optional[str] = None
    app_seconds: Annotated[float, Field(gt=0, le=1e6)] = 60
    results: Optional[Path] = None
    sdk: bool = False
    bundle: Optional[Path] = None
    recorded: Optional[Path] = None
    report_dir: Optional[Path] = None
    quant_image_dir: Optional[Path] = None
    rknn_python: Annotated[Optional[Path], OrInstalledToolkit, Field(validate_default=True)] = None
    model_cfg: Optional[Path] = None
    checkpoint: Optional[str] = None
