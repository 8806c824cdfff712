"""The normalised syntax tree of a running function.

Normalising drops comments, docstrings, annotations, formatting and the function's own name. The text that
results is the same on every Python, which `ast.dump` is not. Decorators and default values are dropped too:
what they produced is on the function object, where `fingerprints.py` reads it.
"""

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_DROPPED_FIELDS = frozenset({"ctx", "kind", "annotation", "returns", "type_comment"})


class Syntax(NamedTuple):
    text: str
    references: list[tuple[str, ...]]
    """The global names that the function reads, with their attributes: `("torch", "cat")`."""
    attributes: list[str]
    """Every attribute name in it, such as `sigmoid` in `x.sigmoid()`."""


def syntax_of(function: FunctionType) -> Syntax | None:
    """None if there is no source, or if it does not compile to the code that the function runs.

    That happens when a file is edited after its import, or when Python has loaded stale bytecode.
    """
    code = function.__code__
    linecache.checkcache(code.co_filename)
    node = _definitions("".join(linecache.getlines(code.co_filename, function.__globals__))).get(code)
    if node is None:
        return None
    signature = node.args
    parameters = [
        signature.posonlyargs,
        signature.args,
        signature.vararg,
        signature.kwonlyargs,
        signature.kwarg,
    ]
    nodes = [child for statement in node.body for child in ast.walk(statement)]
    local = {child.id for child in nodes if isinstance(child, ast.Name) and type(child.ctx) is not ast.Load}
    local |= {child.arg for child in (*nodes, *ast.walk(signature)) if isinstance(child, ast.arg)}
    return Syntax(
        _text([parameters, node.body]),
        sorted({path for path in _paths(node.body) if path[0] not in local}),
        sorted({child.attr for child in nodes if isinstance(child, ast.Attribute)}),
    )


@functools.lru_cache(8)
def _definitions(source: str) -> dict[CodeType, ast.FunctionDef]:
    """Each function of a file, by the code that it compiles to. Code objects compare by value."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the import has already shown them
            tree, module = ast.parse(source), compile(source, "<source>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    nodes = {
        (node.name, min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])): node
        for node in _statements(tree)
        if isinstance(node, ast.FunctionDef)
    }
    places = {code: (code.co_name, code.co_firstlineno) for code in _nested(module)}
    return {code: nodes[place] for code, place in places.items() if place in nodes}


def _statements(node: Any) -> Iterator[ast.AST]:
    """Like `ast.walk`, without the expressions, which are most of a file."""
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, field, ()):
            yield child
            yield from _statements(child)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _text(node: Any) -> str:
    if isinstance(node, list):
        return f"[{','.join(_text(item) for item in node if not _is_docstring(item))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AnnAssign) and node.value:
        return _text(ast.Assign([node.target], node.value))
    if isinstance(node, ast.JoinedStr):  # Python 3.12 leaves empty pieces in a format
        return "f" + _text([piece for piece in node.values if _text(piece) != "''"])
    if not isinstance(node, ast.AST):
        return ascii(node)
    # A newer Python adds fields, which are empty in code that older ones can run.
    fields = (field for field in ast.iter_fields(node) if field[0] not in _DROPPED_FIELDS)
    parts = [f"{name}={_text(value)}" for name, value in sorted(fields) if value not in (None, [])]
    return f"{type(node).__name__}({','.join(parts)})"


def _paths(node: Any) -> Iterator[tuple[str, ...]]:
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        node, attributes = node.value, [node.attr, *attributes]
    if isinstance(node, ast.Name):
        yield node.id, *attributes
    elif isinstance(node, ast.AST):
        yield from _paths([value for name, value in ast.iter_fields(node) if name not in _DROPPED_FIELDS])
    elif isinstance(node, list):
        for item in node:
            yield from _paths(item)
