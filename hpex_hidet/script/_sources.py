"""The syntax of a user's function, from its file or its notebook cell."""

import ast
import functools
import linecache
from collections import Counter
from collections.abc import Iterator
from types import CodeType, FunctionType

from hpex_hidet.script._errors import Mistake

Definition = ast.FunctionDef | ast.Lambda

_parse = functools.lru_cache(maxsize=32)(ast.parse)


def _first_line(node: Definition) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def _holds(node: Definition, code: CodeType) -> bool:
    """Tells apart the lambdas on one line."""
    start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    spans = [span for span in code.co_positions() if span[2] or span[3]]
    return all(start <= (line, column) and (last, stop) <= end for line, last, column, stop in spans)


def definition_of(function: FunctionType) -> Definition:
    code = function.__code__
    linecache.checkcache(code.co_filename)
    if not (text := "".join(linecache.getlines(code.co_filename, function.__globals__))):
        raise Mistake(f"the source of {code.co_name} cannot be read; define it in a file or in a notebook cell")
    found = [
        node
        for node in ast.walk(_parse(text))
        if isinstance(node, Definition)
        and (getattr(node, "name", "<lambda>"), _first_line(node)) == (code.co_name, code.co_firstlineno)
        and (isinstance(node, ast.FunctionDef) or _holds(node, code))
    ]
    if not found:
        raise Mistake(f"{code.co_name} is not a plain function in {code.co_filename}; has the file changed since?")
    return found[-1]


def body_of(definition: Definition) -> list[ast.stmt]:
    if isinstance(definition, ast.FunctionDef):
        return definition.body
    return [ast.copy_location(ast.Return(definition.body), definition.body)]


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, Definition | ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _own_nodes(child)


def local_names(definition: Definition) -> tuple[set[str], set[str]]:
    """All that the function binds, and those among them that an assignment can change."""
    nodes = [node for statement in body_of(definition) for node in _own_nodes(statement)]
    stores = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    counters = {name for node in nodes if isinstance(node, ast.For) for name in ast.walk(node.target)}
    bindings = Counter(name.id for name in stores)
    bindings.update(node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg))
    bindings.update(node.name for node in nodes if isinstance(node, ast.FunctionDef))
    return set(bindings), {name.id for name in stores if name not in counters and bindings[name.id] > 1}
