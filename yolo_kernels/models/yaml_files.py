"""Reads YAML files as people save them, within limits that keep a bad one from taking time or memory."""

import codecs
from pathlib import Path
from typing import Any

import yaml

from .limits import MAX_NESTING, MAX_VALUES, MAX_YAML_BYTES, check_total


class _BoundedLoader(yaml.BaseLoader):
    """Counts as it goes, with each alias as large as what it stands for."""

    depth = values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        check_total(self.depth, "levels of nesting", MAX_NESTING)
        before, is_alias = self.values, self.check_event(yaml.AliasEvent)
        self.depth += 1
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        self.values += getattr(node, "size", 1) if is_alias else 1
        node.size = self.values - before
        check_total(self.values, "values", MAX_VALUES)
        return node


def read_yaml(path: Path, errors: str = "strict") -> Any:
    """Lists, dicts and strings: every scalar stays text, so that a class called `no` or `007` keeps its name.

    `errors` is `bytes.decode`'s, for a file that is neither UTF-8 nor UTF-16.
    """
    with path.open("rb") as file:
        content = file.read(MAX_YAML_BYTES + 1)
    if content.startswith(b"PK\x03\x04"):
        raise ValueError("this is an archive, not a YAML file; `load` reads checkpoints")
    check_total(len(content), "bytes of YAML", MAX_YAML_BYTES)
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = content.decode(encoding, errors).expandtabs(2).replace("\xa0", " ")  # as pasted from a page
        return yaml.load(text, _BoundedLoader)
    except (OverflowError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise ValueError(f"not valid YAML in UTF-8: {error}") from None
