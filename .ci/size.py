"""Fail if the logic in taskproc.py has grown by more than 1%, so that growth is a decision.

Logic is the statements and expressions in the syntax tree. Comments, docstrings and layout are
free. To let the file grow, raise AGREED in the same commit, and say why there.
"""

import ast
import sys
from pathlib import Path

AGREED = 48_000


def logic_in(node):
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if is_docstring:
        return 0
    return isinstance(node, ast.stmt | ast.expr) + sum(map(logic_in, ast.iter_child_nodes(node)))


count = logic_in(ast.parse((Path(__file__).parents[1] / "taskproc.py").read_bytes()))
limit = AGREED * 101 // 100
print(f"taskproc.py has {count:,} nodes of logic, and the limit is {limit:,}")
sys.exit(count > limit)
