"""A function's syntax tree, proven to be what the function runs, and the way back."""

import __future__

import ast
import linecache
import warnings
from collections.abc import Iterator
from copy import deepcopy
from functools import lru_cache, update_wrapper
from types import CodeType, FunctionType
from typing import Any, NamedTuple


class Definition(NamedTuple):
    function: FunctionType
    statement: (
        ast.stmt
    )  # At the top level of its file. It gives `super()` and closures their cells.
    node: ast.FunctionDef  # Inside `statement`; the caller may change it.

    def compiled(self) -> FunctionType:
        """The function with `node` as its body, and all else as it was."""
        old: Any = self.function
        code = _compiled([ast.fix_missing_locations(self.statement)], old.__code__)
        assert code is not None and code.co_freevars == old.__code__.co_freevars
        new = FunctionType(code, old.__globals__, old.__name__, old.__defaults__, old.__closure__)
        new.__kwdefaults__ = old.__kwdefaults__
        update_wrapper(new, old)
        return new


def definition(function: FunctionType) -> Definition | None:
    """None without the source, or if it no longer compiles to the function's own bytecode."""
    code = function.__code__
    body = _parsed("".join(linecache.getlines(code.co_filename, function.__globals__)))
    found = [each for each in body if _start(each) <= code.co_firstlineno <= (each.end_lineno or 0)]
    # A notebook compiles each statement alone; in a file, the imports affect the bytecode.
    if not found or all(_compiled(context, code) != code for context in (found, body)):
        return None
    statement = deepcopy(found[0])
    for node in ast.walk(statement):
        if isinstance(node, ast.FunctionDef) and _start(node) == code.co_firstlineno:
            return Definition(function, statement, node)
    return None


@lru_cache(maxsize=4)
def _parsed(text: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Importing the file has given them once.
            return ast.parse(text).body
    except (SyntaxError, ValueError):
        return []


def _start(node: ast.stmt) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _compiled(body: list[ast.stmt], like: CodeType) -> CodeType | None:
    """Compiles the statements, without running them, and picks out the counterpart of `like`."""
    flags = like.co_flags & __future__.annotations.compiler_flag
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = compile(ast.Module(body, []), like.co_filename, "exec", flags, True)
    except SyntaxError:
        return None
    place = like.co_name, like.co_firstlineno
    return next((c for c in _nested(module) if (c.co_name, c.co_firstlineno) == place), None)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)
