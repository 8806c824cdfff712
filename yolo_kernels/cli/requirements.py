"""The optional packages that each subcommand needs. They are checked first, so that no work is lost."""

import importlib.metadata
import importlib.util
import re
import shlex
import sys
from typing import NamedTuple


class Requirement(NamedTuple):
    module: str
    distribution: str
    oldest: str = ""

    def is_met(self) -> bool:
        """A module may come from another distribution, as `onnxruntime` does from `onnxruntime-gpu`."""
        packages = importlib.metadata.distributions(name=self.distribution) if self.oldest else ()
        installed = next((package.version for package in packages), self.oldest)
        return importlib.util.find_spec(self.module) is not None and _numbers(installed) >= _numbers(
            self.oldest
        )

    def __str__(self) -> str:
        return f"{self.distribution}>={self.oldest}" if self.oldest else self.distribution


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


_SCORING = Requirement("faster_coco_eval", "faster-coco-eval", "1.6.7")
REQUIREMENTS = {
    "train": (_SCORING, Requirement("scipy", "scipy")),
    "val": (_SCORING,),
    "export": tuple(Requirement(name, name) for name in ("onnx", "onnxruntime", "onnxscript")),
}
"""The `programs` extra has them all. It also has lxml, which data/labels.py asks for at a VOC label."""


def advice(command: str) -> str | None:
    """How to install what `command` lacks, if it lacks anything."""
    if missing := [str(needed) for needed in REQUIREMENTS.get(command, ()) if not needed.is_met()]:
        install = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        return f"this needs {', '.join(missing)}. To install what is missing, run:\n  {install}"
    return None
