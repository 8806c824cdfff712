"""Fixtures for the tests of data sets, training and the programs in python/."""

import os
import sys

import pytest
import torch
import yaml

from tests.models.support import small_config
from tests.support.programs import PROGRAMS, words, write_data_set

sys.path.insert(0, str(PROGRAMS))
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def data_file(tmp_path):
    return write_data_set(tmp_path / "données")


@pytest.fixture
def config_file(tmp_path):
    rows = [-1, 1, "Conv", [16, 3, 2]], [-1, 1, "C3", [16]], [-1, 1, "SPPF", [16, 5]]
    (tmp_path / "model.yaml").write_text(yaml.safe_dump(small_config(*rows)))
    return tmp_path / "model.yaml"


@pytest.fixture
def flags(data_file, config_file, tmp_path):
    """The arguments of a short run, which goes to `tmp_path / "exp"`. Later ones override them."""
    settings = ["--img", 64, "--batch-size", 4, "--epochs", 2, "--workers", 0, "--device", "cpu", "--noplots"]
    return lambda *more: words(
        "--data", data_file, "--cfg", config_file, "--project", tmp_path, *settings, *more
    )


@pytest.fixture
def hyp_file(tmp_path):
    def write(**values):
        (tmp_path / "hyp.yaml").write_text(yaml.safe_dump(values))
        return tmp_path / "hyp.yaml"

    return write


@pytest.fixture
def bccd(data, tmp_path):
    splits = {split: f"ImageSets/Main/{split}.txt" for split in ("train", "val", "test")}
    settings = {"path": str(data / "bccd"), "names": ["RBC", "WBC", "Platelets"], **splits}
    (tmp_path / "bccd.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "bccd.yaml"
