"""The public import path of `Imitation`."""

from mmdeploy_parity.models.reference import Imitation

__all__ = ['Imitation']
