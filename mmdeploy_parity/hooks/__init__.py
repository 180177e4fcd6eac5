"""Import this module, or name it in ``custom_imports``, and mmdeploy's own functions run the stages.

A conversion takes part if its deploy config has a ``parity_config`` or imports this module. Others are left alone.
"""

from mmdeploy_parity.hooks import pipelines, rknn

pipelines.install()
rknn.install()
