"""A classifier's head as a user would write it, with a temperature in its softmax."""

from mmpretrain.models import LinearClsHead
from mmpretrain.registry import MODELS


@MODELS.register_module()
class TemperedClsHead(LinearClsHead):
    def _get_predictions(self, cls_score, data_samples):
        return super()._get_predictions(cls_score / 3, data_samples)
