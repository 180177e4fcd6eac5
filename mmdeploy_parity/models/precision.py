"""The precision that a deploy config asks of its backend, read where each backend reads it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from mmdeploy_parity.settings import Precision

Section = Mapping[str, Any]


def backend_precision(backend: str, backend_config: Section) -> Precision:
    return _READERS.get(backend, _by_name)(backend_config)


def rknn_quantises(backend_config: Section) -> bool:
    return bool((backend_config.get('quantization_config') or {}).get('do_quantization', True))


def rknn_precision(config: Section, *, quantises: bool) -> Precision:
    """The toolkit has no fp32 build. Its 16-bit integers have as many digits as fp16, and are held to its limits."""
    return 'int8' if quantises and not str(config.get('quantized_dtype')).startswith('w16') else 'fp16'


def _by_name(config: Section) -> Precision:
    named = str(config.get('precision')).lower()
    return 'int8' if named == 'int8' else 'fp16' if named in ('fp16', 'float16') else 'fp32'


def _first_model(config: Section) -> Section:
    """A model's own entry outranks the common one."""
    own: Section = next(iter(config.get('model_inputs') or ()), {})
    return {**(config.get('common_config') or {}), **own}


def _rknn(config: Section) -> Precision:
    return rknn_precision(config.get('common_config') or {}, quantises=rknn_quantises(config))


def _tensorrt(config: Section) -> Precision:
    options = _first_model(config)
    return 'int8' if options.get('int8_mode') else 'fp16' if options.get('fp16_mode') else 'fp32'


def _openvino(config: Section) -> Precision:
    options = config.get('mo_options') or {}
    words = [f'{name}={value}' for name, value in (options.get('args') or {}).items()]
    line = ' '.join([*words, *(options.get('flags') or ())])
    is_half = re.search(r'--data_type[= ]"?(fp16|half)|--compress_to_fp16(?![= ]"?(false|0|no|off))', line, re.I)
    return 'fp16' if is_half else 'fp32'


def _tvm(config: Section) -> Precision:
    return 'int8' if 'qconfig' in _first_model(config) else 'fp32'


def _vacc(config: Section) -> Precision:
    return 'int8' if (_first_model(config).get('qconfig') or {}).get('dtype') == 'int8' else 'fp16'


def _coreml(config: Section) -> Precision:
    """The older format has no setting, and runs in fp16 wherever it can."""
    is_half = config.get('convert_to') == 'neuralnetwork' or _first_model(config).get('compute_precision') == 'FLOAT16'
    return 'fp16' if is_half else 'fp32'


_READERS: dict[str, Callable[[Section], Precision]] = dict(
    rknn=_rknn, tensorrt=_tensorrt, openvino=_openvino, tvm=_tvm, vacc=_vacc, coreml=_coreml
)
