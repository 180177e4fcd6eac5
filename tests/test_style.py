"""Rules of the source that no linter knows."""

import ast

from tests.test_portability import SOURCES

# What a handler calls to leave a trace. The worker and the doctor's probe print theirs.
LOGGERS = {'log_error', 'explain_error', 'print_exc'}

MOST_BRANCHES = 14


def count_branches(node):
    """Count every kind of branch. Ruff's C901 sees no comprehension, `and`, `or` or conditional expression."""
    if isinstance(node, ast.BoolOp):
        own = len(node.values) - 1
    elif isinstance(node, ast.comprehension):
        own = 1 + len(node.ifs)
    else:
        own = isinstance(node, (ast.If, ast.For, ast.While, ast.IfExp, ast.ExceptHandler, ast.Assert))
    return own + sum(map(count_branches, ast.iter_child_nodes(node)))


def test_no_function_has_too_many_branches():
    found = {
        f'{name.removeprefix("mmdeploy_parity/")}:{node.name}'
        for name, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and count_branches(node) > MOST_BRANCHES
    }
    assert not found, 'Split these functions into named steps.'


def is_broad(kinds):
    return kinds is None or any(getattr(name, 'id', '') in ('Exception', 'BaseException') for name in ast.walk(kinds))


def test_no_broad_handler_swallows_an_error_without_a_trace():
    def is_silent(node):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == 'suppress':
            return any(map(is_broad, node.args))
        if not (isinstance(node, ast.ExceptHandler) and is_broad(node.type)):
            return False
        inner = list(ast.walk(node))
        calls = {ast.unparse(call.func).rpartition('.')[2] for call in inner if isinstance(call, ast.Call)}
        return not (calls & LOGGERS or any(isinstance(one, ast.Raise) for one in inner))

    silent = {name for name, tree in SOURCES.items() if any(map(is_silent, ast.walk(tree)))}
    # These two hand the error to the user: as a diagnosis, and after the run has logged it.
    assert silent == {'mmdeploy_parity/cli/doctor/probe.py', 'mmdeploy_parity/cli/common.py'}


def test_only_upstream_patches_other_packages():
    def patches(node):
        return isinstance(node, ast.ImportFrom) and node.module == 'mmdeploy_parity.upstream.patching'

    users = {name.split('/')[1] for name, tree in SOURCES.items() if any(map(patches, ast.walk(tree)))}
    assert users == {'upstream', 'explain', 'tasks'}  # An imitation patches the user's model, for one call.
