import functools
from unittest import mock

import pytest

import yolo_kernels as yk
from tests.support.anchor_free import batch, package, small_model
from yolo_kernels.bench import upstream
from yolo_kernels.families import verdicts
from yolo_kernels.families.fingerprints import Role, read_versions
from yolo_kernels.families.ultralytics.versions import KNOWN, NMS


@pytest.fixture(autouse=True)
def told(monkeypatch):
    """The verdicts that are printed, by part. A newer release is tested only if all its code is known."""
    if not upstream.is_installed("ultralytics"):
        pytest.skip("the ultralytics package is not installed")
    release = package("utils").__version__
    entries = (entry for role in read_versions(KNOWN).values() for entry in role.values())
    if _key(release) > max(_key(entry["seen"].split()[0]) for entry in entries) and _has_unknown_code():
        pytest.skip(f"ultralytics {release} has changed code that is swapped, and has not been added")
    monkeypatch.setattr(verdicts, "_told", {})
    return verdicts._told


def _key(release):
    return [int(part) for part in release.split(".")[:3]]


@functools.cache
def _has_unknown_code():
    answers, match, module = [], Role.match, package("utils.nms")

    def spy(role, *functions):
        traits = match(role, *functions)
        answers.append(traits or role.file != KNOWN)
        return traits

    with mock.patch.object(Role, "match", spy):
        for is_end_to_end in (False, True):
            yk.patch(small_model(is_end_to_end))(batch())
        NMS.match(getattr(module.non_max_suppression, "__wrapped__", module.non_max_suppression))
        NMS.match(module.TorchNMS.nms)
    return not all(answers)
