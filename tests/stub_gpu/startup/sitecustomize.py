"""Python imports this as it starts, in each process that has the stub's environment."""

import importlib.util
import sys
from pathlib import Path

# The package is loaded by its path, because a script's own folder may hold another `tests`.
_spec = importlib.util.spec_from_file_location("tests.stub_gpu", Path(__file__).parents[1] / "__init__.py")
sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[_spec.name])
importlib.import_module("tests.stub_gpu.install").install()
