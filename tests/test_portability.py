"""What can be known of Windows and of Python 3.9 without running them."""

import ast

from tests.zoo import ROOT

SOURCES = {
    str(file.relative_to(ROOT)): ast.parse(file.read_bytes(), feature_version=(3, 9))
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
