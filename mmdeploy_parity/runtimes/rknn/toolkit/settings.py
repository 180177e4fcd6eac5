"""Read a user's own toolkit settings: the keyword arguments of the toolkit's calls, in JSON, YAML or Python."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mmdeploy_parity.errors import InputError, describe, suggest
from mmdeploy_parity.files import absolute, read_text, require_file
from mmdeploy_parity.models.onnx import graph_inputs, is_quantised, load_graph
from mmdeploy_parity.programs.model_input import ModelInput
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild, check_platform, read_dataset
from mmdeploy_parity.runtimes.rknn.toolkit.toolkit1 import refuse_toolkit1
from mmdeploy_parity.settings import parse_settings, require_shallow
from mmdeploy_parity.store.owner import InputFiles

# The toolkit itself judges the keys of config, of which each release has more.
_KEYS: dict[str, tuple[str, ...]] = {
    'config': (),
    'load_onnx': ('inputs', 'input_size_list', 'outputs'),
    'build': ('do_quantization', 'dataset', 'rknn_batch_size', 'auto_hybrid'),
    'inference': ('data_format', 'inputs_pass_through'),
    'hybrid': ('fp16_tensors', 'tensor_ranges', 'host_tail'),
    'model_input': tuple(ModelInput.model_fields),
}


def read_build(source: str | Path | Mapping[str, Any], onnx_file: Path, read: InputFiles | None = None) -> RknnBuild:
    """Return the build that a settings file, or a mapping of the same form, asks for.

    Args:
        read: Told of the calibration files.
    """
    if isinstance(source, Mapping):
        values, folder = source, Path.cwd()
    else:
        file = require_file(source, 'RKNN settings file')
        values, folder = _read_file(file), file.parent
    require_shallow(values, 'The RKNN settings file')
    calls = _as_calls(values)
    calls['load_onnx'].pop('model', None)
    graph = load_graph(onnx_file)
    inputs = {value.name: len(value.type.tensor_type.shape.dim) for value in graph_inputs(graph)}
    refuse_toolkit1(calls, inputs)
    _refuse_unknown_keys(calls)
    dataset = calls['build'].pop('dataset', None)
    calls['build'].setdefault('do_quantization', dataset is not None)
    _check_build_arguments(calls['build'])
    build = parse_settings(RknnBuild, dict(calls.pop('hybrid'), **calls, onnx_file=onnx_file), 'RKNN settings')
    check_platform(build.config.get('target_platform'), quantises=build.quantises or is_quantised(graph))
    if build.host_tail and not build.load_onnx.get('outputs'):
        raise InputError('hybrid.host_tail needs the tensors at which the build ends. Set load_onnx.outputs.')
    if build.quantises:
        build.calibration = _read_calibration(dataset, folder, len(build.load_onnx.get('inputs') or inputs), read)
    return build


def _refuse_unknown_keys(calls: Mapping[str, Mapping[str, Any]]) -> None:
    for call, known in _KEYS.items():
        for key in calls[call]:
            if known and key not in known:
                raise InputError(f'RKNN settings: {call} has no setting {key!r} here. {suggest(key, known)}')


def _check_build_arguments(arguments: Mapping[str, Any]) -> None:
    if arguments['do_quantization'] not in (True, False):
        raise InputError(f'build.do_quantization must be true or false, not {arguments["do_quantization"]!r}.')
    batch_size = arguments.get('rknn_batch_size')
    if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
        raise InputError(f'build.rknn_batch_size must be 1 or more, not {batch_size!r}. Remove it for no batching.')


def _read_calibration(dataset: object, folder: Path, inputs: int, read: InputFiles | None) -> list[list[Path]]:
    if not isinstance(dataset, str):
        raise InputError('int8 needs calibration data. Set build.dataset, or set build.do_quantization to false.')
    listing = absolute(folder / Path(dataset).expanduser())
    rows = read_dataset(listing, inputs=inputs)
    if read is not None:
        read.add([listing, *(file for row in rows for file in row)])
    return rows


def _read_file(file: Path) -> Any:
    suffix = file.suffix.lower()
    if suffix not in ('.json', '.yaml', '.yml', '.py'):
        raise InputError(f'The RKNN settings must be a .json, .yaml or .py file, not {file}.')
    if suffix == '.py' and _is_a_script(read_text(file)):
        raise InputError(
            f'{file.name} calls the toolkit, and --rknn takes only its settings. To check that script as it is, use: '
            f'mmdeploy-parity run --inputs IMAGES -- {file.name}'
        )
    try:
        if suffix == '.py':
            scope = {'__file__': str(file), '__name__': file.stem}
            exec(compile(read_text(file), file, 'exec'), scope)
            return {name: value for name, value in scope.items() if name in _KEYS}
        return (json.loads if suffix == '.json' else yaml.safe_load)(read_text(file))
    except (Exception, SystemExit) as error:  # A Python file can raise anything.
        raise InputError(f'Cannot load the RKNN settings {file}: {describe(error)}') from error


def _is_a_script(source: str) -> bool:
    """Loading one would run it on the real toolkit, which may look for a device."""
    return bool(re.search(r'\bRKNN(Lite)?\(', source)) and not re.search(r'^config\b *[=:]', source, re.MULTILINE)


def _as_calls(values: Any) -> dict[str, dict[str, Any]]:
    form = 'They hold the arguments of config, load_onnx, build and inference, each under its name, and model_input.'
    if not isinstance(values, Mapping):
        raise InputError(f'The RKNN settings are not a mapping. {form}')
    for name, arguments in values.items():
        if name not in _KEYS:
            raise InputError(f'The RKNN settings have no section {name!r}. {form}')
        if not isinstance(arguments or {}, Mapping):
            raise InputError(f'RKNN settings: {name} is not a mapping. {form}')
    # They travel to the worker as JSON.
    return {name: json.loads(json.dumps(dict(values.get(name) or {}), default=_plain)) for name in _KEYS}


def _plain(value: Any) -> Any:
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, 'tolist'):
        return value.tolist()
    raise InputError(f'The RKNN settings can hold numbers, text, lists and mappings, but not {value!r}.')
