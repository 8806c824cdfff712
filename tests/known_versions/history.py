"""Reads a clone's history, and cuts single functions out of it without importing anything."""

import ast
import builtins
import functools
import importlib.util
import os
import subprocess
from pathlib import Path

FOLDERS = ("models", "utils")
LIBRARIES = {"torch", "torchvision", "math", "numpy", "cv2", "random", "time", "warnings"}


def _git(clone, *arguments):
    # A partial clone would otherwise fetch the files that it lacks.
    command = ["git", "-c", "protocol.allow=never", "-C", clone, *arguments]
    environment = os.environ | {"GIT_NO_LAZY_FETCH": "1"}
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout


def commits(clone, since):
    """A label and a `read(path) -> bytes` for `since`, and for each later commit that changed the folders."""
    blob = functools.cache(lambda name: _git(clone, "cat-file", "blob", name))
    log = functools.partial(_git, clone, "log", "--format=%h %as")
    lines = log("-1", "--end-of-options", since) + log(
        "--reverse", "--end-of-options", f"{since}..HEAD", "--", *FOLDERS
    )
    for line in lines.decode().splitlines():
        entries = _git(clone, "ls-tree", "-rz", line.split()[0], "--", *FOLDERS).decode().split("\0")[:-1]
        blobs = {path: details.split()[2] for details, path in (entry.split("\t", 1) for entry in entries)}
        yield line, lambda path, blobs=blobs: blob(blobs[path]) if path in blobs else b""


@functools.cache
def folder(root):
    return functools.cache(lambda path: Path(root, path).read_bytes() if Path(root, path).is_file() else b"")


@functools.cache
def installed(package):
    """Its folder. Looking for a top-level package does not import it."""
    spec = importlib.util.find_spec(package)
    return spec and Path(spec.origin).parent


@functools.lru_cache(64)
def _top_level(source):
    """The statement that last binds each name of a file, with the alias for an import."""
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return {}
    names = {}
    for node in statements:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names[node.name] = node, None
        elif isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            names[f"*{node.module}"] = node, None
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names |= {(alias.asname or alias.name).partition(".")[0]: (node, alias) for alias in node.names}
        elif isinstance(node, ast.Assign):
            names |= {target.id: (node, None) for target in node.targets if isinstance(target, ast.Name)}
    return names


@functools.lru_cache(4096)
def _text_and_names(function):
    """Without its docstring and annotations, so that running the definition evaluates as little as it can."""
    function.body = function.body[ast.get_docstring(function) is not None :] or [ast.Pass()]
    function.returns = None
    local, read = set(), set()
    for node in ast.walk(function):
        if isinstance(node, ast.arg):
            node.annotation = None
            local.add(node.arg)
    for node in ast.walk(function):
        if isinstance(node, ast.Name):
            (read if isinstance(node.ctx, ast.Load) else local).add(node.id)
    return ast.unparse(function), sorted(read - local)


def classes(read, path):
    return [name for name, (node, _) in _top_level(read(path)).items() if isinstance(node, ast.ClassDef)]


def _method(names, owner, name):
    node = names.get(owner, (None,))[0]
    if not isinstance(node, ast.ClassDef):
        return None
    own = [part for part in node.body if isinstance(part, ast.FunctionDef) and part.name == name]
    inherited = (_method(names, base.id, name) for base in node.bases if getattr(base, "id", owner) != owner)
    return own[-1] if own else next(filter(None, inherited), None)


def _resolve(read, path, name, ignored, parts):
    """Add what `name` means in the file at `path` to `parts`, after all that it needs."""
    top_level = _top_level(read(path))
    node, alias = top_level.get(name, (None, None))
    if name in parts or (node is None and hasattr(builtins, name)):
        return
    if node is None:
        for star in (key for key in reversed(top_level) if key.startswith("*")):
            other = star[1:].removeprefix("yolov5.").replace(".", "/") + ".py"
            if name in _top_level(read(other)):
                return _resolve(read, other, name, ignored, parts)
    module = (getattr(node, "module", None) or alias.name) if alias else ""
    package, *inside = module.split(".")
    if package in LIBRARIES and not getattr(node, "level", 0):
        origin = f"from {module} " if isinstance(node, ast.ImportFrom) else ""
        parts[name] = f"{origin}import {ast.unparse(alias)}"
    elif name in ignored:
        return
    elif isinstance(node, ast.FunctionDef):
        parts[name] = ""
        text, needs = _text_and_names(node)
        for needed in needs:
            _resolve(read, path, needed, ignored, parts)
        del parts[name]
        parts[name] = text
    elif isinstance(node, ast.ImportFrom) and alias.name == name:
        if package == "ultralytics" and installed(package):
            read = folder(installed(package))
        elif package != "yolov5":
            inside = [*path.split("/")[: -node.level], package, *inside]
        _resolve(read, "/".join(inside) + ".py", name, ignored, parts)
    else:
        parts[name] = f"# {name} is not defined"


def excerpt(read, path, owner, names, ignored):
    """A module that defines these functions, or these methods in a class `Subject`, and what they call.

    None if the file lacks one of them.
    """
    top_level, parts, texts = _top_level(read(path)), {}, []
    for name in names:
        node = _method(top_level, owner, name) if owner else top_level.get(name, (None,))[0]
        if not isinstance(node, ast.FunctionDef):
            return None
        text, needs = _text_and_names(node)
        texts.append(text)
        for needed in needs:
            _resolve(read, path, needed, ignored, parts)
    if owner:
        texts = ["\n    ".join(["class Subject(Base):", *"\n".join(texts).splitlines()])]
    return "\n".join([*parts.values(), *texts, ""])
