"""A head whose loss has its own way from logits to scores."""

import torch
from mmdet.models import SSDHead
from mmdet.registry import MODELS


class TemperedLoss(torch.nn.Module):
    custom_cls_channels = True

    def get_activation(self, logits):
        return (logits / 2).softmax(1)[:, :-1]


@MODELS.register_module()
class TemperedSSDHead(SSDHead):
    def __init__(self, **settings):
        super().__init__(**settings)
        # SSDHead's own loss_cls is None, and a class attribute, which would hide a submodule.
        vars(self)['loss_cls'] = TemperedLoss()
