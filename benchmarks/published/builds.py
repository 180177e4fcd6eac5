"""The builds of a model: with the right settings, and with the mistakes that people make."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.int8.plain import pixels
from benchmarks.published import graphs
from benchmarks.published.models import MODELS, Model
from benchmarks.published.samples import image_files

RIGHT = ('int8', 'fp16')
# Each mistake, after the precision of its build, and the cause that names it.
MISTAKES = {
    'fp16_reversed_colours': 'input_channel_order',
    'int8_one_calibration_image': 'calibration_too_small',
    'fp16_other_mean_and_std': 'input_mean_std',
    'int8_calibration_divided_by_255': 'calibration_range_mismatch',
    'int8_uncut': 'shared_quant_scale',
}
_DECODER_FILE = """from pathlib import Path

from benchmarks.published.graphs import decoder_of
from benchmarks.published.models import MODELS

decode = decoder_of(MODELS[{name!r}], Path({file!r}))
"""


@dataclass(frozen=True)
class Build:
    """One of ``RIGHT`` or ``MISTAKES``, of one of ``MODELS``. ``sources`` is the user's folder."""

    sources: Path
    name: str
    kind: str

    @property
    def model(self) -> Model:
        return MODELS[self.name]

    @property
    def folder(self) -> Path:
        return self.sources / 'results' / self.name / self.kind

    @property
    def onnx_file(self) -> Path:
        is_cut = self.model.is_cut and self.kind != 'int8_uncut'
        return self.folder.parent / (graphs.BODY if is_cut else graphs.WHOLE)

    @property
    def reverses_colours(self) -> bool:
        return self.kind == 'fp16_reversed_colours'

    def images(self, purpose: str) -> list[Path]:
        return image_files(self.model, self.sources, self.folder.parent, purpose)

    def pixels(self, image: np.ndarray) -> np.ndarray:
        """Return a BGR image as the model should get it, in NHWC."""
        return pixels(image, *self.model.size, self.model.model_input)

    def fed(self, image: np.ndarray) -> np.ndarray:
        """Return what this build's application passes to ``inference``."""
        right = self.pixels(image)
        return np.ascontiguousarray(right[..., ::-1] if self.reverses_colours else right)

    def result(self, step: str) -> dict[str, Any] | None:
        file = self.folder / f'{step}.json'
        return json.loads(file.read_bytes()) if file.exists() else None

    def write(self) -> None:
        """Write the ONNX files, the settings, the calibration data and the decoder, unless they are there."""
        settings = self.folder / 'rknn.json'
        if settings.exists():
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        if not any(self.folder.parent.glob('*/rknn.json')):
            graphs.write_graphs(self.model, self.sources, self.folder.parent)
        decoder = _DECODER_FILE.format(name=self.name, file=str(self.onnx_file))
        (self.folder / 'decode.py').write_text(decoder, encoding='utf-8')
        build = dict(do_quantization=self.kind.startswith('int8'))
        if build['do_quantization']:
            build['dataset'] = str(self._write_calibration())
        content = dict(model_input=self.model.model_input, config=self._config(), build=build)
        settings.write_text(json.dumps(content), encoding='utf-8')

    def _config(self) -> dict[str, Any]:
        stated = self.model.model_input
        mean, std = stated['mean'], stated['std']
        if self.kind == 'fp16_other_mean_and_std':
            # The settings of another model's script: 0 to 1 is the most usual, and -1 to 1 the next.
            mean, std = ([127.5] * 3, [127.5] * 3) if std == [255] * 3 else ([0] * 3, [255] * 3)
        config = dict(target_platform='rk3588', mean_values=[mean], std_values=[std])
        if self.onnx_file.name == graphs.WHOLE and self.model.crashing_rules:
            config['disable_rules'] = self.model.crashing_rules
        if self.kind.startswith('int8'):
            config['quant_img_RGB2BGR'] = stated['channel_order'] == 'bgr'
        return config

    def _write_calibration(self) -> Path:
        files = self.images('calibration')[: 1 if self.kind == 'int8_one_calibration_image' else None]
        names = []
        for number, file in enumerate(files):
            array = self.pixels(cv2.imread(str(file)))
            if self.kind == 'int8_calibration_divided_by_255':
                names.append(f'{number}.npy')
                np.save(self.folder / names[-1], np.float32(array.transpose(0, 3, 1, 2) / 255))
            else:
                names.append(f'{number}.png')
                is_bgr = self.model.model_input['channel_order'] == 'bgr'
                cv2.imwrite(str(self.folder / names[-1]), array[0] if is_bgr else array[0, ..., ::-1])
        listing = self.folder / 'calibration.txt'
        listing.write_text('\n'.join(names), encoding='utf-8')
        return listing


def mistakes_of(name: str) -> list[str]:
    """Return the mistakes that a model can have. The first differs from one model to the next."""
    kinds = [kind for kind in MISTAKES if MODELS[name].is_cut or kind != 'int8_uncut']
    first = list(MODELS).index(name) % len(kinds)
    return kinds[first:] + kinds[:first]
