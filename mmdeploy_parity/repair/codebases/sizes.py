"""``restore=dict(sizes=True)``: those of mmseg's modules that turn a size into a Python number keep it dynamic."""

from __future__ import annotations

from typing import Any

import torch
from mmdeploy.core import FUNCTION_REWRITER

from mmdeploy_parity.repair.codebases.common import divided, length, switches


@FUNCTION_REWRITER.register_rewriter('mmseg.models.utils.wrappers.Upsample.forward')
def upsample__forward(self: Any, x: torch.Tensor) -> torch.Tensor:
    context = FUNCTION_REWRITER.get_context()
    if self.size or not switches(context).get('sizes'):
        return context.origin_func(self, x)
    size = [(length(x, axis).float() * self.scale_factor).long() for axis in (2, 3)]
    return torch.nn.functional.interpolate(x, size, mode=self.mode, align_corners=self.align_corners)


@FUNCTION_REWRITER.register_rewriter('mmseg.models.decode_heads.isa_head.ISAHead.forward')
def isa_head__forward(self: Any, inputs: Any) -> torch.Tensor:
    context = FUNCTION_REWRITER.get_context()
    if not switches(context).get('sizes'):
        return context.origin_func(self, inputs)
    features = self.in_conv(self._transform_inputs(inputs))
    return self.cls_seg(self.out_conv(torch.cat([_interlaced_attention(self, features), features], 1)))


def _interlaced_attention(head: Any, features: torch.Tensor) -> torch.Tensor:
    """Tile the map, attend between the tiles, and then within each. It is padded even where it needs no padding."""
    channels, height, width = int(features.shape[1]), length(features, 2), length(features, 3)
    tile = tuple(head.down_factor)
    rows, columns = divided(height + tile[0] - 1, tile[0]), divided(width + tile[1] - 1, tile[1])
    spare_rows, spare_columns = rows * tile[0] - height, columns * tile[1] - width
    top, left = divided(spare_rows, 2), divided(spare_columns, 2)
    padded = torch.nn.functional.pad(features, (left, spare_columns - left, top, spare_rows - top))
    tiled = padded.reshape(-1, channels, rows, tile[0], columns, tile[1])
    between = head.global_relation(tiled.permute(0, 3, 5, 1, 2, 4).reshape(-1, channels, rows, columns))
    between = between.reshape(-1, *tile, channels, rows, columns)
    within = head.local_relation(between.permute(0, 4, 5, 3, 1, 2).reshape(-1, channels, *tile))
    within = within.reshape(-1, rows, columns, channels, *tile)
    whole = within.permute(0, 3, 1, 4, 2, 5).reshape(-1, channels, rows * tile[0], columns * tile[1])
    return whole[:, :, top : top + height, left : left + width]
