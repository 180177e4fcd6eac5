"""What can be known of Windows and of Python 3.9 without running them."""

import ast
import io
import os
import sys
from types import SimpleNamespace

import pytest

from mmdeploy_parity import versions
from mmdeploy_parity.cli.doctor.environment import Environment
from mmdeploy_parity.cli.doctor.traps import _broken
from mmdeploy_parity.report import text
from mmdeploy_parity.report.terminal import output_to_log
from tests.zoo import ROOT, Case

SOURCES = {
    file.relative_to(ROOT).as_posix(): ast.parse(file.read_bytes(), feature_version=(3, 9))
    for file in (ROOT / 'mmdeploy_parity').rglob('*.py')
}
# The RKNN toolkit exists only for Linux.
PORTABLE = {name: tree for name, tree in SOURCES.items() if '/rknn/' not in name}
POSIX_ONLY = {
    *('fcntl', 'grp', 'pty', 'pwd', 'resource', 'termios'),
    *(f'os.{name}' for name in ('fork', 'getuid', 'killpg', 'mkfifo', 'setsid', 'symlink', 'sysconf', 'uname')),
    *(f'signal.{name}' for name in ('SIGALRM', 'SIGHUP', 'SIGKILL', 'SIGUSR1', 'alarm', 'setitimer')),
}


def places(is_fault):
    return [f'{name}:{node.lineno}' for name, tree in PORTABLE.items() for node in ast.walk(tree) if is_fault(node)]


def test_nothing_is_posix_only():
    def is_posix_only(node):
        if isinstance(node, ast.Import):
            return any(alias.name in POSIX_ONLY for alias in node.names)
        if isinstance(node, ast.ImportFrom):
            return any({node.module, f'{node.module}.{alias.name}'} & POSIX_ONLY for alias in node.names)
        if isinstance(node, ast.Constant):
            return node.value == 'fork'
        return isinstance(node, ast.Attribute) and ast.unparse(node) in POSIX_ONLY

    assert places(is_posix_only) == []


def test_no_text_file_is_opened_in_the_default_encoding():
    def leans_on_the_default(node):
        if not isinstance(node, ast.Call) or {keyword.arg for keyword in node.keywords} & {'encoding', None}:
            return False
        if ast.unparse(node.func) in ('open', 'os.fdopen'):
            return len(node.args) < 2 or 'b' not in ast.unparse(node.args[1])
        if len(node.args) == 2:  # An `OwnedFolder` takes a name and a text, and writes UTF-8.
            return False
        return isinstance(node.func, ast.Attribute) and node.func.attr in ('read_text', 'write_text')

    assert places(leans_on_the_default) == []


class WindowsConsole(io.StringIO):
    """It writes to the console's handle, which it loses when its descriptor is redirected."""

    def isatty(self):
        return True

    def write(self, _):
        raise OSError(6, 'The handle is invalid')


def test_a_print_reaches_the_log_on_a_windows_console(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, 'stdout', WindowsConsole())
    with output_to_log(tmp_path / 'log'):
        print('模型')
    assert (tmp_path / 'log').read_text(encoding='utf-8').split() == ['模型']
    assert isinstance(sys.stdout, WindowsConsole)


@pytest.mark.parametrize(
    ('system', 'command'),
    [('nt', r'run C:\a\b.py "my R&D\\" "a""b"'), ('posix', r"""run 'C:\a\b.py' 'my R&D\' 'a"b'""")],
)
def test_commands_are_quoted_for_the_users_shell(system, command, monkeypatch):
    monkeypatch.setattr(text, 'os', SimpleNamespace(name=system))
    assert text.shell_command(['run', r'C:\a\b.py', 'my R&D\\', 'a"b']) == command


def test_too_old_a_torch_is_named_in_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(versions.metadata, 'version', lambda name: '1.11.0+cu113' if name == 'torch' else '9')
    sentence = 'torch is 1.11.0+cu113, and mmdeploy_parity needs 1.12 or later.'
    outcome = Case.of('ssd').deploy(tmp_path / 'out')
    assert (outcome.exit_code, outcome.report['error']) == (2, sentence)
    environment = Environment(os.fspath(sys.executable), {'torch': '1.11.0+cu113'}, {})
    assert [problem.text for problem in _broken(environment)] == [sentence]
