import functools
import importlib.util
import itertools
import json
import math
import os
import types
from pathlib import Path

import pytest
import torch

import yolo_kernels as yk
from tests.known_versions import catalogue, history
from yolo_kernels.families import fingerprints
from yolo_kernels.families.fingerprints import Fingerprint, Role, Unpatched
from yolo_kernels.families.yolov5 import hub, is_stateless, versions

SOURCE = """
import math, torch
GAIN = 3
def helper(x, eps=1e-7):
    return torch.sigmoid(x).clamp(eps) * math.pi
def subject(x, power=2):
    total = max([helper(y) ** power for y in x if y is not None]) * GAIN
    assert total >= 0, f"{total!r:>{power}} is {total:.3f} é"
    return total
"""


@pytest.fixture
def load(tmp_path):
    numbers = itertools.count()

    def load(source=SOURCE, name=None):
        path = tmp_path / f"{name or next(numbers)}.py"
        path.write_text(source, encoding="utf-8")
        os.utime(path, (1e9, 1e9))
        spec = importlib.util.spec_from_file_location("example", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load


def digest(function):
    return Fingerprint([function], frozenset(), False).digest


@pytest.fixture
def role(load, tmp_path):
    roles = {"example": {digest(load().subject): {"traits": {}}}}
    (tmp_path / "known.json").write_text(json.dumps({"version": 1, "roles": roles}))
    return Role(tmp_path / "known.json", "example", versions.NoTraits)


def test_the_hash_is_the_same_on_every_python(load):
    assert digest(load().subject) == "1a2dffd1b3d382ba91f49ec19e6ddd54"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "def subject(x, power=2):",
            'def subject(x: list,\n  power: int = 1 + 1) -> float:  # why\n    """What."""',
        ),
        ("total = max(", "total: float = max(\n\n"),
        ("1e-7", "0.0000001"),
        ("import math, torch", "import torch\n\n\nimport math, os"),
    ],
)
def test_comments_annotations_and_formatting_do_not_count(load, role, old, new):
    assert role.match(load(SOURCE.replace(old, new)).subject)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("power=2", "power=2.0"),
        ("1e-7", "1e-6"),
        ("GAIN = 3", "GAIN = 4"),
        (">= 0", "> 0"),
        (".3f", ".4f"),
        ("def helper", "@torch.no_grad()\ndef helper"),
        ("def subject", "@torch.no_grad()\ndef subject"),
        ("def helper", "import functools\n@functools.cache\ndef helper"),
        ("GAIN = 3", "GAIN = 3\nmax = torch.max"),
        ("import math, torch", "import cmath as math, numpy as torch"),
    ],
)
def test_any_other_edit_counts(load, role, old, new):
    assert old in SOURCE
    assert role.match(load(SOURCE.replace(old, new)).subject) is None


def disguised(function):
    return functools.wraps(function)(lambda *arguments: function(*arguments))


@pytest.mark.parametrize(
    "change",
    [
        lambda module: (module, "helper", disguised(module.helper)),
        lambda module: (module, "GAIN", 3.5),
        lambda module: (module, "torch", types.SimpleNamespace(sigmoid=torch.tanh)),
        lambda module: (module, "max", min),
        lambda module: (module.helper, "__defaults__", (0.1,)),
        lambda module: (module.helper, "__code__", (lambda x, eps: x).__code__),
        lambda module: (module.subject, "__code__", module.helper.__code__),
        lambda module: (math, "pi", 3.0),
        lambda module: (torch, "sigmoid", torch.tanh),
        lambda module: (torch, "sigmoid", disguised(torch.sigmoid)),
        lambda module: (torch.Tensor, "clamp", torch.Tensor.clamp_max),
        lambda module: (torch.Tensor, "__mul__", disguised(torch.Tensor.__mul__)),
    ],
)
def test_a_change_is_noticed_on_the_next_call_and_so_is_its_undoing(load, role, monkeypatch, change):
    module = load()
    assert role.match(module.subject)
    with monkeypatch.context() as patching:
        patching.setattr(*change(module), raising=False)
        assert role.match(module.subject) is None
    assert role.match(module.subject)


def test_a_later_call_hashes_nothing(load, role, monkeypatch):
    module = load()
    role.match(module.subject)
    monkeypatch.setattr(fingerprints, "syntax_of", None)
    assert role.match(module.subject)


def test_the_source_must_be_that_of_the_running_code(load, role, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    edited = load(SOURCE.replace(">= 0", ">= 1"), "file")
    stale = load(SOURCE, "file")  # of the same size and time, so Python loads the earlier bytecode
    assert stale.subject.__code__ == edited.subject.__code__
    removed, typed = load(SOURCE, "removed"), {}
    (tmp_path / "removed.py").unlink()
    exec(SOURCE, typed)
    for function in (edited.subject, stale.subject, removed.subject, typed["subject"]):
        assert role.match(function) is None
        assert "source" in role.why_unknown(function)


def test_a_closure_is_not_taken_for_a_global(load, role):
    start = SOURCE.index("def subject")
    nested = "def make(helper):\n" + "".join(f"    {line}\n" for line in SOURCE[start:].splitlines())
    assert role.match(load(f"{SOURCE[:start]}{nested}    return subject\n").make(abs)) is None


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch.nn.Conv2d, "forward", disguised(torch.nn.Conv2d.forward)),
        (torch.nn.Conv2d.forward, "__code__", (lambda self, x: x).__code__),
        (torch.nn, "Conv2d", type("Conv2d", (torch.nn.Conv2d,), {})),
    ],
)
def test_unpatched(monkeypatch, owner, name, value):
    is_unpatched = Unpatched("torch.nn.Conv2d.forward")
    assert is_unpatched()
    monkeypatch.setattr(owner, name, value)
    assert not is_unpatched()


def test_a_file_of_another_format_is_refused(tmp_path):
    (tmp_path / "known.json").write_text('{"version": 99}')
    with pytest.raises(ValueError, match="format 99"):
        fingerprints.read_versions(tmp_path / "known.json")


def test_the_maintainers_checks_find_what_is_stored_for_the_package(upstream):
    package = history.folder(Path(upstream("models.yolo").__file__).parents[1])
    stored, passed = fingerprints.read_versions(versions.KNOWN) | fingerprints.read_versions(hub.KNOWN), set()
    for excerpt in catalogue.excerpts([("package", package)]):
        for version in filter(lambda version: version.traits, catalogue.judge_all(*excerpt)):
            passed.add(version.place.role.name)
            assert stored[version.place.role.name][version.digest]["traits"] == version.traits._asdict()
    assert passed == set(stored)


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("utils/loss.py", "CIoU=True", "DIoU=True"),
        ("utils/loss.py", "g = 0.5", "g = 0.4"),
        ("utils/general.py", "max_nms = 30000", "max_nms = 3000"),
        ("utils/augmentations.py", "ar_thr=100", "ar_thr=60"),
        ("utils/dataloaders.py", "random.shuffle(indices)", "indices.reverse()"),
        ("models/yolo.py", "- 0.5", "- 0.4"),
        ("models/common.py", "return self.act(self.conv(x))", "self.seen = x; return x"),
    ],
)
def test_the_maintainers_checks_fail_other_behaviour(upstream, path, old, new):
    package = history.folder(Path(upstream("models.yolo").__file__).parents[1])
    snapshots = [
        ("package", package),
        (
            "edited",
            lambda name: package(name).replace(old.encode(), new.encode()) if name == path else package(name),
        ),
    ]
    (excerpt,) = (excerpt for excerpt in catalogue.excerpts(snapshots) if excerpt[1].startswith("edited"))
    assert [version.traits for version in catalogue.judge_all(*excerpt)] == [None]


def test_every_block_of_ours_is_stateless_until_it_is_patched(monkeypatch):
    from yolo_kernels.models import blocks, variants

    kinds = [
        kind for module in (blocks, variants) for kind in vars(module).values() if isinstance(kind, type)
    ]
    kinds = [kind for kind in kinds if getattr(kind, "forward", len).__module__.startswith("yolo_kernels")]
    assert len(kinds) > 12
    assert [kind for kind in kinds if not is_stateless(kind.__new__(kind))] == []
    model = yk.patch(yk.models.build("yolov5n").fuse())
    assert is_stateless(model) and is_stateless(model.head) and is_stateless(model.model[0])
    monkeypatch.setattr(yk.models.C3, "forward", disguised(yk.models.C3.forward))
    monkeypatch.setattr(yk.models.DetectionModel, "_forward_once", lambda self, x: x)
    monkeypatch.setattr(torch, "stack", torch.cat)
    assert not any(map(is_stateless, (model, model.head, model.model[2])))


@pytest.mark.parametrize("config", ["yolov5n.yaml", "segment/yolov5n-seg.yaml"])
def test_upstreams_models_are_stateless(upstream, config):
    yolo = upstream("models.yolo")
    model = yolo.Model(Path(yolo.__file__).parent / config).fuse()
    own = [module for module in model.modules() if not type(module).__module__.startswith("torch.")]
    assert all(map(is_stateless, own))
    model.model[0].forward = lambda x: x
    assert not is_stateless(model.model[0])
