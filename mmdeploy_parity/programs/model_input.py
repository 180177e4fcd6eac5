"""What an ONNX model was trained on, stated apart from the toolkit's settings so that it can test them."""

from __future__ import annotations

from typing import Annotated, Literal, Optional

from pydantic import BeforeValidator, Field, FiniteFloat

from mmdeploy_parity.settings import Settings

_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, (int, float)) else value)
_ANY_CASE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
_Means = Annotated[list[FiniteFloat], Field(min_length=1), _AS_LIST]
_Deviations = Annotated[list[Annotated[FiniteFloat, Field(gt=0)]], Field(min_length=1), _AS_LIST]


class ModelInput(Settings):
    """It holds for each input that is an image. What it leaves out is assumed, and the report says so.

    Attributes:
        mean: With ``std``, on a scale of 0 to 255 and in the model's channel order. One number serves all channels.
    """

    channel_order: Annotated[Optional[Literal['rgb', 'bgr']], _ANY_CASE] = None
    mean: Optional[_Means] = None
    std: Optional[_Deviations] = None
    resize: Annotated[Literal['stretch', 'letterbox'], _ANY_CASE] = 'stretch'

    @property
    def states_normalisation(self) -> bool:
        return self.mean is not None or self.std is not None

    @property
    def takes_bgr(self) -> bool | None:
        return None if self.channel_order is None else self.channel_order == 'bgr'
