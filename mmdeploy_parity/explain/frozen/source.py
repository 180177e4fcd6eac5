"""Lines of the user's code."""

from __future__ import annotations

import ast
import dis
import inspect
import linecache
import os
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Literal, NamedTuple

import numpy as np
import torch

import mmdeploy_parity

Role = Literal['branch', 'loop', 'assertion', 'value']


def _folder(package: ModuleType) -> str:
    return f'{Path(package.__file__ or "").parent}{os.sep}'


_OWN = _folder(mmdeploy_parity)
_LIBRARIES = _folder(torch), _folder(np)
_INTERCEPTIONS = ('__torch_function__', '__torch_dispatch__')


class Line(NamedTuple):
    file: str
    number: int

    @property
    def short(self) -> str:
        return f'{Path(self.file).name}:{self.number}'

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f'{self.file}:{self.number}' + (f' (`{text}`)' if text else '')


def calling_line(paths: Mapping[int, str]) -> tuple[str, Line] | None:
    """Return the module and the line that made an intercepted call of torch. None if this package made it.

    Args:
        paths: The path of each module, by its ``id``.
    """
    frames = _frames()
    next(frame for frame in frames if frame.f_code.co_name in _INTERCEPTIONS)
    line, module = None, None
    for frame in frames:
        file = frame.f_code.co_filename
        if file.startswith(_OWN):
            break
        if line is None and not file.startswith(_LIBRARIES):
            line = Line(file, frame.f_lineno)
        if module is None and frame.f_code.co_argcount:
            module = paths.get(id(frame.f_locals.get(frame.f_code.co_varnames[0])))
        if line and module is not None:
            break
    return line and (module or '', line)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def line_using(module: torch.nn.Module, attribute: str) -> Line | None:
    """Return the line of the module's own code that sets an attribute, or else the first that reads it."""
    uses = [
        (not instruction.opname.startswith('STORE'), Line(code.co_filename, number))
        for code in _own_code(module)
        for number, instruction in _numbered(code)
        if instruction.argval == attribute and instruction.opname.endswith(('_ATTR', '_METHOD'))
    ]
    return min(uses, key=lambda use: use[0])[1] if uses else None


def _own_code(module: torch.nn.Module) -> list[CodeType]:
    """Return the methods that are not torch's and may run in a call, with ``forward`` first."""
    members = [item for owner in (module, *type(module).__mro__) for item in vars(owner).items()]
    members.sort(key=lambda item: item[0] != 'forward')
    functions = [
        inspect.unwrap(value)
        for name, value in members
        if inspect.isfunction(value) and name not in ('__init__', 'train', 'eval')
    ]
    codes = [function.__code__ for function in functions if inspect.isfunction(function)]
    return [code for code in codes if not code.co_filename.startswith(_LIBRARIES)]


def _numbered(code: CodeType) -> Iterator[tuple[int, dis.Instruction]]:
    starts, number = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        number = starts.get(instruction.offset) or number
        yield number, instruction


def role_of(line: Line) -> Role:
    """Tell what a value that Python reads on a line decides, there or through the variable that it is put in."""
    scope = _scope_of(line)
    variables = _assigned(scope, line)
    conditions = [condition for node in ast.walk(scope) for condition in _conditions(node)]
    direct = [role for role, test in conditions if _spans(test, line)]
    later = [role for role, test in conditions if test.lineno > line.number and variables & _names(test)]
    return next(iter([*direct, *(role for role in later if role != 'assertion')]), 'value')


def _assigned(scope: ast.AST, line: Line) -> set[str]:
    assignments = [node for node in ast.walk(scope) if isinstance(node, ast.Assign) and _spans(node, line)]
    return {name for node in assignments for target in node.targets for name in _names(target)}


def _scope_of(line: Line) -> ast.AST:
    tree = _parsed(''.join(linecache.getlines(line.file)))
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and _spans(node, line)]
    return max(functions, key=lambda node: node.lineno) if functions else tree


@lru_cache(maxsize=8)
def _parsed(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except SyntaxError:  # The file has been edited since, or is a notebook's cell.
        return ast.parse('')


def _conditions(node: ast.AST) -> Iterator[tuple[Role, ast.expr]]:
    if isinstance(node, ast.While):
        yield 'loop', node.test
    elif isinstance(node, (ast.For, ast.comprehension)):
        yield 'loop', node.iter
    elif isinstance(node, ast.Assert):
        yield 'assertion', node.test
    elif isinstance(node, ast.IfExp):
        yield 'branch', node.test
    elif isinstance(node, ast.If):
        roles: dict[type, Role] = {ast.Break: 'loop', ast.Raise: 'assertion'}
        yield roles.get(type(node.body[-1]), 'branch'), node.test


def _spans(node: ast.stmt | ast.expr, line: Line) -> bool:
    return node.lineno <= line.number <= (node.end_lineno or node.lineno)


def _names(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
