"""How a converted model is called."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mmdeploy_parity.programs.feed import Feed


@dataclass(frozen=True)
class Interface:
    """Its input and outputs, and what a program has to do beside its feed and its reading.

    Attributes:
        outputs: Their names.
        is_rknn: Whether it takes NHWC through the board's runtime.
        chip_normalises: Whether it applies mean and std itself.
        clip: What a program has to clip the boxes to, to give PyTorch's: the canvas, the image or zero.
        joins_heads: Whether the build ends at its heads, and ``decode.py`` beside it runs the rest.
        onnx_outputs: The outputs to ask the ONNX file for, if they are not all of them in its own order.
        mask_threshold: For a model whose third output holds masks, the probability at which a pixel is set.
        operators: Those of mmdeploy's own that the graph holds.
        operator_library: The file in which ONNX Runtime finds them.
    """

    input: str
    outputs: Sequence[str]
    shape: tuple[int, int] | None
    is_rknn: bool = False
    chip_normalises: bool = False
    clip: str | None = None
    joins_heads: bool = False
    onnx_outputs: Sequence[str] | None = None
    mask_threshold: float | None = None
    operators: Sequence[str] = ()
    operator_library: str | None = None

    def dtype(self, feed: Feed) -> str:
        are_pixels = self.chip_normalises or not feed.normalises
        return 'uint8' if self.is_rknn and are_pixels and not feed.resizes_floats else 'float32'
