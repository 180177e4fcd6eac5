"""The ways in which an installation of mmdeploy or the RKNN toolkit is known to break, each with its mend."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Literal, NamedTuple

from mmdeploy_parity.cli.doctor.environment import Environment
from mmdeploy_parity.versions import too_old

# A problem stops work that the installed packages are there for. A note limits a feature, or explains a warning.
Severity = Literal['problem', 'note']


class Problem(NamedTuple):
    """What is wrong, the command that mends it, and the words by which its import errors are known."""

    severity: Severity
    text: str
    mend: str | None = None
    signs: tuple[str, ...] = ()


class Need(NamedTuple):
    """A package, a module that proves it works, what it is for, and the arguments of the pip that installs it."""

    package: str
    module: str
    purpose: str
    install: str


_MMDEPLOY = 'deploy and check'
# The library in onnx 1.16.2 does not load on Windows.
_ONNX = 'install "onnx==1.16.1"' if sys.platform == 'win32' else 'install "onnx==1.16.2"'
# Left to itself, pip brings NumPy 2, for which torch 2.1 and mmcv were not built.
_NUMPY_1 = '"numpy<2" "opencv-python<4.12"'
NEEDS = (
    Need('numpy', 'numpy', 'every command', 'install "numpy<2"'),
    Need('onnx', 'onnx', 'every command', _ONNX),
    Need('onnxruntime', 'onnxruntime', 'every command', 'install onnxruntime'),
    Need('opencv-python', 'cv2', 'images', 'install "opencv-python<4.12"'),
    Need('torch', 'torch', _MMDEPLOY, 'install "torch==2.1.2" "torchvision==0.16.2" "numpy<2"'),
    Need('mmengine', 'mmengine', _MMDEPLOY, f'install "mmengine==0.10.7" {_NUMPY_1}'),
    # It compiles its operators against the torch that is installed.
    Need('mmcv', 'mmcv.ops', _MMDEPLOY, f'install --no-build-isolation --no-cache-dir "mmcv==2.1.0" {_NUMPY_1}'),
    Need('mmdet', 'mmdet', 'detectors', 'install "mmdet==3.3.0" "numpy<2"'),
    # With its dependencies it would take protobuf back to 3.20.
    Need('mmdeploy', 'mmdeploy.apis', _MMDEPLOY, 'install --no-deps "mmdeploy==1.3.1"'),
)
_MMDEPLOY_IMPORTS = ('aenum', 'grpcio', 'multiprocess', 'prettytable', 'six', 'terminaltables')
_SUPPORTED = {'mmdeploy': '>=1.3,<1.4', 'mmdet': '>=3.1,<3.4', 'torch': '>=1.12,<2.2'}


def diagnose(env: Environment) -> list[Problem]:
    """Return what is wrong with the environment that runs the commands."""
    findings = [*_broken(env), *_limited(env)]
    signs = [sign for finding in findings for sign in finding.signs]
    errors = set()
    for need in NEEDS:
        result = env.imports[need.module]
        if result.absent:
            severity: Severity = 'problem' if _is_required(env, need) else 'note'
            text = f'{need.package} is not installed. It is needed for {need.purpose}.'
            findings.append(Problem(severity, text, env.pip(need.install)))
        # One broken package fails the same way in all that import it.
        elif result.error and result.error not in errors and not any(sign in result.error for sign in signs):
            errors.add(result.error)
            if result.error not in {other.error for other in env.imports.values() if other.absent}:
                text = f'{need.module} cannot be imported ({result.error}).'
                findings.append(Problem('problem', text, _reinstall(env, need)))
    return findings


def _need(package: str) -> Need:
    return next(need for need in NEEDS if need.package == package)


def _is_required(env: Environment, need: Need) -> bool:
    """Whoever has no OpenMMLab package at all can still use ``tensors``."""
    uses_mmdeploy = any(not env.imports[module].absent for module in ('mmdeploy.apis', 'mmdet'))
    return need.purpose == 'every command' or (uses_mmdeploy and need.package != 'mmdet')


def _reinstall(env: Environment, need: Need) -> str:
    return f'{env.pip(f"uninstall -y {need.package}")} && {env.pip(need.install)}'


def _broken(env: Environment) -> Iterator[Problem]:
    def anything_fails(words: str) -> bool:
        return any(env.fails(module, words) for module in env.imports)

    for package, text in too_old(env.versions).items():
        yield Problem('problem', text, env.pip(_need(package).install))
    if env.fails('cv2', 'libGL'):
        mend = env.pip('install --force-reinstall --no-deps "opencv-python-headless<4.12"')
        yield Problem('problem', 'OpenCV needs libGL, which this system lacks.', mend, ('libGL',))
    if env.has('numpy', '>=2') and (env.has('torch', '<2.3') or anything_fails('numpy')):
        text = f'NumPy is {env.versions["numpy"]}, but packages here were built for NumPy 1.'
        yield Problem('problem', text, env.pip(f'install {_NUMPY_1}'), ('numpy', 'Numpy'))
    if anything_fails('pkg_resources'):
        text = 'pkg_resources is missing: mmdeploy imports it, and new releases of setuptools leave it out.'
        yield Problem('problem', text, env.pip('install "setuptools<80"'), ('pkg_resources',))
    yield from _broken_openmmlab(env)


def _broken_openmmlab(env: Environment) -> Iterator[Problem]:
    mmcv = _need('mmcv')
    if env.fails('mmcv.ops', 'mmcv._ext') or env.fails('mmcv.ops', 'undefined symbol'):
        text = "mmcv has no operators that fit this torch. Compile them, or take conda-forge's mmcv."
        mend = f'{env.pip("uninstall -y mmcv mmcv-lite")} && {env.pip(mmcv.install)}'
        yield Problem('problem', text, mend, ('mmcv._ext', 'undefined symbol'))
    elif env.fails('mmdet', 'MMCV=='):
        # mmdet 3.2 was the first to allow mmcv 2.1.
        install = mmcv.install.replace('2.1.0', '2.0.1') if env.has('mmdet', '<3.2') else mmcv.install
        text = f'mmdet refuses this mmcv ({env.imports["mmdet"].error})'
        yield Problem('problem', text, env.pip(install), ('MMCV==',))
    if env.has('mmdeploy') and (lacking := [name for name in _MMDEPLOY_IMPORTS if not env.has(name)]):
        severity: Severity = 'problem' if env.fails('mmdeploy.apis') else 'note'
        text = f'mmdeploy lacks {", ".join(lacking)}, as after an installation with --no-deps.'
        yield Problem(severity, text, env.pip(f'install {" ".join(lacking)}'), tuple(lacking))


def _limited(env: Environment) -> Iterator[Problem]:
    if not env.has('mmdeploy'):
        return
    if env.has('onnx', '>=1.18'):
        text = (
            f'mmdeploy cannot partition a model with onnx {env.versions["onnx"]}, and RKNN detectors are partitioned.'
        )
        yield Problem('problem', text, env.pip(_ONNX))
    if not env.has('onnxconverter-common', '<1.15'):
        text = 'ONNX Runtime fp16 needs onnxconverter-common 1.14. Later ones write detectors that do not load.'
        yield Problem('note', text, env.pip('install --no-deps "onnxconverter-common==1.14.0"'))
    if env.has('protobuf', '>3.20.2'):
        yield Problem('note', 'pip may say that mmdeploy needs protobuf <= 3.20.2. It runs with protobuf 4 too.')
    for package, versions in _SUPPORTED.items():
        if env.has(package) and not env.has(package, versions) and package not in too_old(env.versions):
            text = f'{package} {env.versions[package]} has not been tried ({versions} has). Causes may go unexplained.'
            yield Problem('note', text)
