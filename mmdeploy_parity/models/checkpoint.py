"""Build the PyTorch model as mmdeploy does, and see whether the checkpoint really fits it."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from mmdeploy_parity.errors import InputError, describe
from mmdeploy_parity.models.deployment import Deployment
from mmdeploy_parity.upstream.mmdeploy_fixes import private_copy
from mmdeploy_parity.upstream.mmengine_fixes import checkpoints_loaded_by

# What torch.load says of a file that is cut short depends on its format and on where it ends.
_SIGNS_OF_DAMAGE = ('PytorchStreamReader', 'unexpected EOF', 'Invalid argument')


@dataclass(frozen=True)
class LoadedModel:
    """A model in evaluation mode, with what mmengine would only have logged about its weights."""

    module: torch.nn.Module
    class_names: list[str]
    missing_keys: list[str]
    unused_keys: list[str]

    @property
    def lacks_weights(self) -> bool:
        """Whether something learnt is missing, and not just a buffer that the model computes."""
        tensors = self.module.state_dict(keep_vars=True)
        learnt = {key for key, tensor in tensors.items() if isinstance(tensor, torch.nn.Parameter)}
        return any(key in learnt or key.endswith(('running_mean', 'running_var')) for key in self.missing_keys)

    @property
    def mismatch(self) -> str | None:
        """A sentence on the weights that did not load, if there are any."""
        problems = [
            f'{verb} {len(keys)} tensors that the model {which} ({", ".join(keys[:3])}{", ..." * (len(keys) > 3)})'
            for verb, which, keys in (('lacks', 'needs', self.missing_keys), ('has', 'ignores', self.unused_keys))
            if keys
        ]
        return f'The checkpoint {" and ".join(problems)}.' if problems else None


def load_model(deployment: Deployment) -> LoadedModel:
    """Build the model. A checkpoint that is plainly for another model is refused.

    The weights are those under ``state_dict``, as in mmdet's tests and in the export. ``EMAHook`` saves the averaged
    ones there, and despite its name ``ema_state_dict`` holds the raw ones, which only a resumed training reads.
    """
    found: dict[str, Any] = {}

    def load_and_inspect(stock_load: Callable, model: torch.nn.Module, *args: Any, **kwargs: Any) -> dict:
        # Modules rename old keys as they load, so only the loader knows what is really missing.
        def record(_: torch.nn.Module, keys: Any) -> None:
            found.update(missing=list(keys.missing_keys), unused=list(keys.unexpected_keys))

        with model.register_load_state_dict_post_hook(record):
            try:
                content = stock_load(model, *args, **kwargs)
            except Exception as error:
                raise InputError(_why_unloadable(deployment.checkpoint, error)) from error
        _refuse_other_model(model, content.get('state_dict', content), found['missing'], deployment.checkpoint)
        found['meta'] = content['meta'] if isinstance(content.get('meta'), dict) else {}
        return content

    try:
        with checkpoints_loaded_by(load_and_inspect):
            module = _untouched_task(deployment).build_pytorch_model(deployment.checkpoint)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f'Cannot build the model from its config: {describe(error)}') from error
    missing, unused = (_significant(found.get(kind, [])) for kind in ('missing', 'unused'))
    return LoadedModel(module, _class_names(deployment, found.get('meta', {})), missing, unused)


def _untouched_task(deployment: Deployment) -> Any:
    """mmdeploy's task for mmpose turns ``flip_test`` off in the config that it is given."""
    task = copy.copy(deployment.task)
    task.model_cfg = private_copy(deployment.model_cfg)
    return task


def _why_unloadable(checkpoint: str, error: Exception) -> str:
    text, advice = str(error), ''
    if 'weights_only' in text:
        advice = 'torch 2.6 and later refuse its metadata. If you trust it, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1.'
    elif 'No state_dict found' in text:
        advice = 'It holds no dict of weights. Save it with torch.save(dict(state_dict=model.state_dict()), path).'
    elif isinstance(error, pickle.UnpicklingError):
        advice = 'It is no PyTorch file. The order is: deploy config, model config, checkpoint, image.'
    elif isinstance(error, EOFError) or any(sign in text for sign in _SIGNS_OF_DAMAGE):
        advice = 'It is damaged or cut short. Copy or download it again.'
    return f'Cannot load the checkpoint {checkpoint}. {advice or describe(error)}'


def _misplaced(weights: dict, needed: Collection[str]) -> str | None:
    """Say where the right weights are, if they are in the file but not where mmengine looks."""
    for name, value in weights.items():
        if (
            isinstance(value, dict)
            and sum(str(key).removeprefix('module.') in needed for key in value) > len(needed) / 2
        ):
            return f'under {name!r}, where mmdeploy does not look. Save them under "state_dict"'
    first = next(iter(needed))
    for prefix in (key.removesuffix(first) for key in weights if key.endswith(f'.{first}')):
        if sum(prefix + key in weights for key in needed) > len(needed) / 2:
            return f'with the prefix {prefix!r}, which mmdeploy does not strip. Save them without it'
    return None


def _significant(keys: list[str]) -> list[str]:
    """Leave out what training keeps beside the weights."""
    return [key for key in keys if not key.endswith('num_batches_tracked') and not key.startswith('ema_')]


def _refuse_other_model(model: torch.nn.Module, weights: dict, missing: list[str], checkpoint: str) -> None:
    needed = model.state_dict()
    advice = f'The checkpoint {checkpoint} is for another model than the model config describes'
    if len(_significant(missing)) > len(_significant(list(needed))) / 2:
        if where := _misplaced(weights, needed):
            raise InputError(f'The checkpoint {checkpoint} holds the weights {where}.')
        raise InputError(f'{advice}: it lacks {len(missing)} of {len(needed)} tensors, such as {missing[0]}.')
    for key, tensor in weights.items():
        wanted = needed.get(key.removeprefix('module.'))
        if isinstance(wanted, torch.Tensor) and wanted.numel() > 1 and wanted.shape != tensor.shape:
            raise InputError(f'{advice}: {key} has the shape {list(tensor.shape)}, not {list(wanted.shape)}.')


def _class_names(deployment: Deployment, meta: dict) -> list[str]:
    dataset = (deployment.model_cfg.get('test_dataloader') or {}).get('dataset') or {}
    for source in (meta.get('dataset_meta'), meta, dataset.get('metainfo')):
        names = (source or {}).get('classes') or (source or {}).get('CLASSES')
        if names:
            return [names] if isinstance(names, str) else [str(name) for name in names]
    return []
