"""The registries through which a module named in ``custom_imports`` adds a stage or a cause."""

from mmengine.registry import Registry

STAGES = Registry('parity stage', scope='mmdeploy_parity')
CAUSES = Registry('parity cause', scope='mmdeploy_parity')
