"""Makes one random edit in a function."""

import ast

_OPERATORS = [ast.Add, ast.Sub, ast.Mult]  # a division by activations would magnify rounding without bound
_COMPARISONS = [ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq]
_STATEMENTS = [
    "{0} = {0} * 1.5",
    "{0} = {0} + 1",
    "{0} = {0}.clamp(max=0.5)",
    "{0} = {0}.detach()",
    "{0} *= 0.5",
]


def _other(rng, kinds, current):
    return rng.choice([kind for kind in kinds if kind is not type(current)])()


def _mutate(rng, node):
    """Whether this kind of node could be changed."""
    if isinstance(node, ast.Constant) and type(node.value) is bool:
        node.value = not node.value
    elif isinstance(node, ast.Constant) and type(node.value) in (int, float):
        node.value += rng.choice([1, 2] if type(node.value) is int else [1e-6, 0.25])
    elif isinstance(node, ast.BinOp | ast.AugAssign):
        node.op = _other(rng, _OPERATORS, node.op)
    elif isinstance(node, ast.Compare):
        node.ops[0] = _other(rng, _COMPARISONS, node.ops[0])
    elif isinstance(node, ast.FunctionDef | ast.For | ast.If):
        names = [
            name.id for name in ast.walk(node) if isinstance(name, ast.Name) and type(name.ctx) is ast.Store
        ]
        line = rng.choice(_STATEMENTS).format(rng.choice(names or ["x"]))
        node.body.insert(rng.randrange(len(node.body)) + isinstance(node, ast.For), ast.parse(line).body[0])
    else:
        return False
    return True


def mutant(rng, source, function):
    """A module's source, with one change in the body of `function`, such as "Detect.forward"."""
    scope = tree = ast.parse(source)
    for part in function.split("."):
        scope = next(node for node in scope.body if getattr(node, "name", None) == part)
    nodes = [scope, *(node for statement in scope.body for node in ast.walk(statement))]
    while not _mutate(rng, rng.choice(nodes)):
        pass
    return ast.unparse(tree)
