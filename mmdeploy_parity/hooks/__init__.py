"""Import this module, or name it in ``custom_imports``, and mmdeploy's own functions run the stages.

A conversion takes part if its deploy config has a ``parity_config`` or imports this module. Others are left alone.
"""

import importlib
from contextlib import suppress

from mmdeploy_parity.hooks import pipelines
from mmdeploy_parity.upstream import mmdet_fixes

pipelines.install()
try:
    importlib.import_module('mmdeploy.backend.rknn')
except ImportError:
    pass  # The toolkit is there but broken. mmdeploy cannot use it either, and the other backends must still work.
else:
    from mmdeploy_parity.hooks import rknn

    rknn.install()
# The script draws in processes of its own, where this import is all of ours that runs. A user of another codebase
# has no mmdet, or one that refuses their mmcv with an assertion.
with suppress(ImportError, AssertionError):
    mmdet_fixes.install()
