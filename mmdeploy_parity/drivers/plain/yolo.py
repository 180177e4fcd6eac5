"""Recognise a YOLO model's convention and its preprocessing, and say what was assumed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import onnx

from mmdeploy_parity.drivers.plain.options import PlainOptions
from mmdeploy_parity.drivers.tensor_samples import Inputs
from mmdeploy_parity.errors import InputError, UnusableSampleError
from mmdeploy_parity.models.engine import Arrays, Engine
from mmdeploy_parity.programs.feed import Feed
from mmdeploy_parity.programs.from_description import yolo_program
from mmdeploy_parity.programs.program import Program
from mmdeploy_parity.programs.yolo.conventions import CONVENTIONS, USUAL_NMS_IOU, Convention, recognise, with_anchors
from mmdeploy_parity.programs.yolo.layout import Layout
from mmdeploy_parity.programs.yolo.observation import Metadata, Observation
from mmdeploy_parity.programs.yolo.scale import InputScale
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.samples.arrays import channel_axis, input_size, read_pixels

SAMPLES_OBSERVED = 6

_INPUT_WORDS = {
    ('channel_order', 'rgb'): 'RGB',
    ('channel_order', 'bgr'): 'BGR',
    ('std', 255): 'divided by 255',
    ('std', 1): 'from 0 to 255',
    ('resize', 'letterbox'): 'a letterbox at the top left',
    ('resize', 'letterbox_center'): 'a centred letterbox',
}


@dataclass
class Yolo:
    """A recognised model.

    Attributes:
        implied: The keys of ``model_input`` that its convention gives and the user has not stated.
    """

    layout: Layout
    options: PlainOptions
    implied: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_arrays(cls, engine: Engine, rows: Sequence[Arrays], metadata: Metadata, options: PlainOptions) -> Yolo:
        """Recognise it from its outputs on some inputs, or raise `InputError` with the choices."""
        if len(rows[0]) != 1 or channel_axis(rows[0][0].shape) is None:
            raise InputError(
                'Detection needs a decoder for a model that does not take one image: --decode FILE.py:FUNCTION.'
            )
        outputs = [engine(row) for row in rows if row[0].shape == rows[0][0].shape]
        shapes = ', '.join(str(list(output.shape)) for output in outputs[0])
        # Outputs whose length varies are those of an NMS within the graph, which no built-in decoder reads.
        alike = [row for row in outputs if [array.shape for array in row] == [array.shape for array in outputs[0]]]
        stacked = [np.concatenate([np.atleast_1d(array)[:1] for array in column]) for column in zip(*alike)]
        seen = Observation(stacked, input_size(rows[0][0].shape), metadata, is_named=options.family is not None)
        return cls(with_anchors(recognise(seen, options.family, shapes), options.anchor_sizes()), options)

    @classmethod
    def from_pictures(
        cls, engine: Engine, built: RknnModel, inputs: Inputs, metadata: Metadata, options: PlainOptions
    ) -> Yolo:
        """Likewise from images. Its preprocessing is then that of its convention, unless the graph denies that."""
        stated, port = built.build.model_input, built.trained_ports[0]
        pixels = list(islice(_readable(inputs, port.shape), SAMPLES_OBSERVED))
        if not pixels:
            raise InputError(f'None of the images can be read, such as {inputs.samples[0].name}.')
        scale = InputScale(built.whole, pixels[0])
        std = None if stated.states_normalisation else scale.usual_std()
        rows = [[port.normalise(image) if std is None else (image / std).astype(port.dtype)] for image in pixels]
        yolo = cls.from_arrays(engine, rows, metadata, options)
        convention = yolo.convention
        usual: dict[str, Any] = dict(channel_order=convention.channel_order)
        if not stated.states_normalisation:
            usual.update(mean=[0], std=[scale.std_for(convention.title, convention.std)])
        usual.update(resize=convention.resize)
        given = stated.model_dump(exclude_unset=True, exclude_none=True)
        yolo.implied = {key: value for key, value in usual.items() if key not in given}
        return yolo

    @property
    def convention(self) -> Convention:
        return CONVENTIONS[self.layout.family]

    def program(self, feed: Feed) -> Program:
        return yolo_program(self.layout, feed, self.options.nms_iou or USUAL_NMS_IOU)

    def assumptions(self, pad_value: int) -> str:
        """Return the report's one line on all that the user has not stated."""
        values = {key: value[0] if isinstance(value, list) else value for key, value in self.implied.items()}
        feeding = [_INPUT_WORDS[item] for item in values.items() if item in _INPUT_WORDS]
        if 'resize' in values:
            feeding[-1] += f' on grey {pad_value}'
        parts = [', '.join(self._output_facts()), ', '.join(feeding)]
        if self.layout.needs_nms and self.options.nms_iou is None:
            parts.append(f'NMS at IoU {USUAL_NMS_IOU:g}')
        return f'{"; ".join(filter(None, parts))}.'

    def _output_facts(self) -> list[str]:
        settings = self.layout.settings
        facts = {
            f'The outputs of {self.convention.title} (--decode {self.layout.family})': True,
            'split at the heads': self.layout.is_split,
            'with masks': 'prototypes' in settings,
            'with keypoints': 'keypoints' in settings,
            'with boxes as fractions of the input': settings.get('unit', [1, 1]) != [1, 1],
            "with YOLOv5's anchors for COCO (--anchors gives others)": 'anchors' in settings
            and self.options.anchors is None,
        }
        return [fact for fact, holds in facts.items() if holds]


def read_metadata(graph: onnx.ModelProto) -> Metadata:
    return Metadata({entry.key: entry.value for entry in graph.metadata_props})


def _readable(inputs: Inputs, shape: Sequence[int]) -> Iterator[np.ndarray]:
    for sample in inputs.samples:
        with suppress(UnusableSampleError):  # It is reported when all samples are read.
            yield read_pixels(sample.files[0], shape)
