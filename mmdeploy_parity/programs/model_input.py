"""What an ONNX model was trained on, stated apart from the toolkit's settings so that it can test them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Optional

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat

from mmdeploy_parity.programs.feed import INTERPOLATIONS, Colour, Feed, Size
from mmdeploy_parity.settings import Settings, parse_settings


def _known_interpolation(name: str) -> str:
    """Return a feed's name for a filter. Without a library before it, it is OpenCV's."""
    name = name.replace('_', ' ').replace('-', ' ').removeprefix('opencv ')
    if name not in INTERPOLATIONS:
        raise ValueError(f'choose one of {", ".join(known.replace(" ", "_") for known in INTERPOLATIONS)}')
    return name


_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, (int, float)) else value)
_ANY_CASE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
_Means = Annotated[list[FiniteFloat], Field(min_length=1), _AS_LIST]
_Deviations = Annotated[list[Annotated[FiniteFloat, Field(gt=0)]], Field(min_length=1), _AS_LIST]
_Sides = Annotated[list[Annotated[int, Field(gt=0, le=16384)]], Field(min_length=1, max_length=2), _AS_LIST]


class ModelInput(Settings):
    """It holds for each input that is an image. What it leaves out is assumed, and the report says so.

    Attributes:
        mean: With ``std``, on a scale of 0 to 255 and in the model's channel order. One number serves all channels.
        pad_value: The grey of a letterbox's bars.
        crop_ratio: The share of the resized image's shorter edge that a centre crop keeps.
        size: The input's height and width, for a model that does not fix them.
    """

    channel_order: Annotated[Optional[Literal['rgb', 'bgr']], _ANY_CASE] = None
    mean: Optional[_Means] = None
    std: Optional[_Deviations] = None
    resize: Annotated[Literal['stretch', 'letterbox', 'letterbox_center', 'center_crop'], _ANY_CASE] = 'stretch'
    pad_value: Annotated[int, Field(ge=0, le=255)] = 114
    interpolation: Annotated[str, _ANY_CASE, AfterValidator(_known_interpolation)] = 'bilinear'
    crop_ratio: Annotated[float, Field(ge=0.1, le=1)] = 0.875
    size: Optional[_Sides] = None

    @property
    def states_normalisation(self) -> bool:
        return self.mean is not None or self.std is not None

    @property
    def takes_bgr(self) -> bool | None:
        return None if self.channel_order is None else self.channel_order == 'bgr'

    def overridden(self, changes: Mapping[str, Any]) -> ModelInput:
        return parse_settings(ModelInput, {**self.model_dump(exclude_unset=True), **changes}, 'model_input')

    def with_defaults(self, implied: Mapping[str, Any]) -> ModelInput:
        """Fill in what was not stated. Those keys still count as unstated, so saved settings do not hold them."""
        stated = self.model_dump(exclude_unset=True, exclude_none=True)
        return ModelInput.model_construct(set(stated), **{**implied, **stated})

    def resizing(self, size: Size) -> Feed:
        """Return the feed that brings an image to a width and a height, and leaves its values as they are."""
        if self.resize == 'stretch':
            return Feed('stretch', size, interpolation=self.interpolation)
        if self.resize == 'center_crop':
            width, height = (math.floor(edge / self.crop_ratio) for edge in size)
            return Feed('cover', (width, height), 'down', self.interpolation, crop=size)
        return Feed(
            'inside',
            size,
            'half to even',
            self.interpolation,
            canvas=size,
            colour=per_channel(self.pad_value),
            pad_value=None,
            anchor='centre' if self.resize == 'letterbox_center' else 'top left',
        )


def per_channel(values: Any) -> Colour:
    return tuple(np.resize(np.asarray(values, float), 3).tolist())
