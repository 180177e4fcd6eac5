"""Recognise settings that were written for toolkit 1, and say what toolkit2 has in their place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.runtimes.rknn.toolkit.build import PLATFORMS, TOOLKIT1_PLATFORMS

_REMOVE = 'toolkit2 has no equivalent. Remove it.'
_KEYS = {
    'config.reorder_channel': (
        'toolkit2 never reorders channels at inference, so there is no equivalent. Remove it. If it was "2 1 0", '
        'reverse the channels before the call. quant_img_RGB2BGR does so for calibration images only.'
    ),
    'config.channel_mean_value': 'use mean_values=[[m0, m1, m2]] and std_values=[[s, s, s]].',
    'config.batch_size': _REMOVE,
    'config.epochs': _REMOVE,
    'config.force_builtin_perm': _REMOVE,
    'config.need_horizontal_merge': _REMOVE,
    'config.output_optimize': _REMOVE,
    'config.quantize_input_node': _REMOVE,
    'config.merge_dequant_layer_and_output_node': _REMOVE,
    'build.pre_compile': _REMOVE,
    'inference.data_type': 'toolkit2 takes the type from the array. Remove it.',
}
_DTYPES = {
    'asymmetric_quantized-u8': "use 'w8a8', which is signed: toolkit2 has no unsigned type.",
    'asymmetric_affine-u8': "use 'w8a8', which is signed: toolkit2 has no unsigned type.",
    'dynamic_fixed_point-i8': "toolkit2 has no equivalent. The nearest is 'w8a8'.",
    'dynamic_fixed_point-8': "toolkit2 has no equivalent. The nearest is 'w8a8'.",
    'dynamic_fixed_point-i16': "use 'w16a16i_dfp'.",
    'dynamic_fixed_point-16': "use 'w16a16i_dfp'.",
}


def refuse_toolkit1(calls: Mapping[str, Mapping[str, Any]], ranks: Mapping[str, int]) -> None:
    """Raise one error that lists every setting of toolkit 1.

    Args:
        calls: The keyword arguments of each of the toolkit's calls.
        ranks: The number of axes of each of the model's inputs.
    """
    given = [f'{call}.{key}' for call, arguments in calls.items() for key in arguments]
    problems = [f'{key}: {_KEYS[key]}' for key in given if key in _KEYS]
    problems += [*_config_problems(calls['config']), *_size_problems(calls['load_onnx'], ranks)]
    if problems:
        listed = ' '.join(f'({number}) {problem}' for number, problem in enumerate(dict.fromkeys(problems), 1))
        raise InputError(f'The RKNN settings were written for toolkit 1, and this is toolkit2. {listed}')


def _config_problems(config: Mapping[str, Any]) -> Iterator[str]:
    platform, dtype = config.get('target_platform'), str(config.get('quantized_dtype'))
    for chip in platform if isinstance(platform, list) else [platform]:
        if str(chip).lower() in TOOLKIT1_PLATFORMS:
            yield (
                f'config.target_platform={chip!r}: toolkit2 has no equivalent and cannot build for this chip. '
                f'Its chips are {", ".join(PLATFORMS)}.'
            )
    if isinstance(platform, list):
        yield 'config.target_platform: toolkit2 takes one name, not a list.'
    if dtype in _DTYPES:
        yield f'config.quantized_dtype={dtype!r}: {_DTYPES[dtype]}'


def _size_problems(load_onnx: Mapping[str, Any], ranks: Mapping[str, int]) -> Iterator[str]:
    sizes, names = load_onnx.get('input_size_list'), load_onnx.get('inputs')
    if isinstance(sizes, list):
        for name, size in zip(names if isinstance(names, list) else ranks, sizes):
            if isinstance(size, list) and len(size) + 1 == ranks.get(str(name)):
                yield f'load_onnx.input_size_list: toolkit2 wants the batch axis, {[1, *size]} for {size}.'
