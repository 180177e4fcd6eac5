"""Everything that decides what the toolkit builds, as data."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import absolute, read_text
from mmdeploy_parity.models.precision import rknn_precision
from mmdeploy_parity.programs.model_input import ModelInput
from mmdeploy_parity.settings import Precision

PLATFORMS = (
    *('rk2118', 'rk3562', 'rk3566', 'rk3568', 'rk3576', 'rk3588'),
    *('rv1103', 'rv1103b', 'rv1106', 'rv1106b', 'rv1126b'),
)
TOOLKIT1_PLATFORMS = ('rk1806', 'rk1808', 'rk3399pro', 'rv1109', 'rv1126')
INT8_ONLY_PLATFORMS = ('rv1103', 'rv1103b', 'rv1106', 'rv1106b')

# The lowest and the highest value that int8 holds.
Range = tuple[float, float]


def _ascending(span: Range) -> Range:
    if span[0] >= span[1]:
        raise ValueError('a range is [lowest, highest]')
    return span


class RknnBuild(BaseModel):
    """An ONNX file, and the keyword arguments of the toolkit's calls of the same names.

    Attributes:
        calibration: Takes the place of ``build.dataset``: a row for each sample, with a file for each input.
        fp16_tensors: The ONNX tensors whose layers a quantised build keeps in fp16, by hybrid quantisation.
        tensor_ranges: The int8 ranges that take the place of the calibrated ones, by ONNX tensor.
        host_tail: Whether the part of the file after ``load_onnx.outputs`` runs on the host, and so counts.
        model_input: The toolkit never sees it, so it is no part of a dump, or of what identifies a build.
    """

    model_config = ConfigDict(protected_namespaces=())

    onnx_file: Path
    config: dict[str, Any]
    load_onnx: dict[str, Any] = {}
    build: dict[str, Any] = {}
    inference: dict[str, Any] = {}
    calibration: list[list[Path]] = []
    fp16_tensors: list[str] = []
    tensor_ranges: dict[str, Annotated[tuple[FiniteFloat, FiniteFloat], AfterValidator(_ascending)]] = {}
    host_tail: bool = False
    model_input: ModelInput = Field(default_factory=ModelInput, exclude=True)

    @property
    def quantises(self) -> bool:
        return bool(self.build.get('do_quantization', True))

    @property
    def is_hybrid(self) -> bool:
        """Whether it takes the toolkit's two steps, between which its plan is edited."""
        return self.quantises and bool(self.fp16_tensors or self.tensor_ranges)

    @property
    def allows_fp16(self) -> bool:
        return str(self.config.get('target_platform')).lower() not in INT8_ONLY_PLATFORMS

    @property
    def precision(self) -> Precision:
        return rknn_precision(self.config, quantises=self.quantises)

    @property
    def batch_size(self) -> int:
        return max(self.build.get('rknn_batch_size') or 1, 1)

    def reads_calibration_as_bgr(self, slot: int) -> bool:
        """Tell whether the toolkit turns an input's calibration images, which it reads as RGB, round."""
        setting = self.config.get('quant_img_RGB2BGR')
        return bool(any(setting[slot : slot + 1]) if isinstance(setting, list) else setting)

    def uncut(self) -> RknnBuild:
        """Return the build of the whole model, with the tail that this one leaves to the host."""
        arguments = {key: value for key, value in self.load_onnx.items() if key != 'outputs'}
        return self.model_copy(update=dict(load_onnx=arguments, host_tail=False)) if self.host_tail else self

    def with_config(self, **changes: Any) -> RknnBuild:
        """Return the build with other arguments of ``config``. None takes one out."""
        config = {key: value for key, value in {**self.config, **changes}.items() if value is not None}
        return self.model_copy(update={'config': config})


def check_platform(platform: object, *, quantises: bool) -> None:
    """Refuse a chip that toolkit2 is known to refuse. The toolkit has the last word on names not listed here."""
    choices = f'Set target_platform to one of: {", ".join(PLATFORMS)}.'
    if not isinstance(platform, str) or not platform:
        raise InputError(f'The RKNN settings name no chip. {choices}')
    if platform.lower() in TOOLKIT1_PLATFORMS:
        raise InputError(f'target_platform={platform!r} is a chip of toolkit 1, which toolkit2 cannot serve. {choices}')
    if platform.lower() in INT8_ONLY_PLATFORMS and not quantises:
        raise InputError(f'{platform} cannot run fp16. Set do_quantization=True, or choose another chip.')


def read_dataset(path: Path, *, inputs: int = 1) -> list[list[Path]]:
    """Read the toolkit's calibration list. Entries are relative to the list."""
    if not path.is_file():
        raise InputError(f'The calibration list does not exist: {path}')
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        # With one input the line is one path, spaces and all.
        entries = [line.strip()] if inputs == 1 else line.split()
        row = [absolute(path.parent / entry.strip('"').replace('\\', '/')) for entry in entries]
        if len(row) != inputs:
            raise InputError(f'{path}, line {number}: {len(row)} files for a model with {inputs} inputs.')
        for file in row:
            if not file.is_file():
                raise InputError(f'{path}, line {number}: there is no file {file}')
        rows.append(row)
    if not rows:
        raise InputError(f'The calibration list is empty: {path}')
    return rows
