"""What the model's source code says about a line."""

from __future__ import annotations

import ast
import linecache
from functools import lru_cache

from fxsum._utils.frames import Place


@lru_cache(maxsize=4)
def _functions(source: str) -> list[ast.FunctionDef]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    except SyntaxError:  # a notebook's cell, or a file that has changed
        return []


def _spans(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def is_read_later(place: Place) -> bool:
    """Whether a line stores its result, in a container or in a variable that a later line reads."""
    linecache.checkcache(place.file)
    functions = _functions("".join(linecache.getlines(place.file)))
    around = [function for function in functions if _spans(function, place.line)]
    nodes = list(ast.walk(around[-1])) if around else []
    assignments = [node for node in nodes if isinstance(node, ast.Assign | ast.AnnAssign)]
    statement = next((each for each in assignments if _spans(each, place.line)), None)
    if statement is None:
        return False
    stored = [it for it in ast.walk(statement) if isinstance(getattr(it, "ctx", None), ast.Store)]
    if any(isinstance(target, ast.Subscript | ast.Attribute) for target in stored):
        return True
    end = statement.end_lineno or place.line
    later = [node for node in nodes if isinstance(node, ast.Name) and node.lineno > end]
    for name in (target.id for target in stored if isinstance(target, ast.Name)):
        uses = [node for node in later if node.id == name]
        for each in around[-1].body:
            own = [type(use.ctx) for use in uses if _spans(each, use.lineno)]
            if ast.Load in own:
                return True
            if own and isinstance(each, ast.Assign):
                break  # it is overwritten, whatever the branch
    return False
