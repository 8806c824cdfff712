"""A damaged model file either gives a sound model, or a ValueError that names the file."""

import io
import zipfile

import pytest
import torch
import yaml
from hypothesis import strategies as st

from tests.support.fuzzing import altered, garbled, read_or_refused, values
from tests.support.strategies import examples
from yolo_kernels import models
from yolo_kernels.models.layers import MODULES

from .support import small_config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CONFIG = small_config([-1, 1, "SPPF", [16, 5]], activation="nn.LeakyReLU(0.1)", ch=3, classic=False)
TENSORS = [
    torch.zeros(0),
    torch.ones(2),
    torch.ones(16).long(),
    torch.ones(16, device="meta"),
    torch.ones(2, 2),
]


def check(read, path):
    if model := read_or_refused(read, path):
        if read is models.load:  # a YAML file may ask for any amount of work
            assert model(torch.zeros(1, 3, 32, 32))[0].shape[2] == 5 + model.nc
        assert [type(name) for name in model.names] == [str] * model.nc
        assert model.stride.isfinite().all() and model.stride.min() > 0


def saved(contents):
    file = io.BytesIO()
    torch.save(contents, file)
    return file


def yaml_text(draw, path):
    path.write_bytes(garbled(draw, yaml.safe_dump(CONFIG, default_flow_style=None).encode()))
    check(models.build, path)


def yaml_values(draw, path):
    path.write_text(yaml.safe_dump(altered(draw, CONFIG)))
    check(models.build, path)


def yaml_rows(draw, path):
    arguments = draw(st.lists(st.sampled_from([1, 2, 3, [3, 5]]) | values, max_size=5))
    row = [draw(st.sampled_from([-1, -1, [-1, 0]])), 1, draw(st.sampled_from(list(MODULES)))]
    path.write_text(yaml.safe_dump(small_config([*row, [16] * draw(st.booleans()) + arguments])))
    check(models.build, path)


def plain_checkpoint(draw, path):
    models.save(models.build(CONFIG), path)
    torch.save(altered(draw, torch.load(path), values | st.sampled_from(TENSORS)), path)
    check(models.load, path)


def pickled_attributes(draw, path):
    model = models.build(CONFIG)
    model.names = dict(enumerate(model.names))
    attributes = vars(draw(st.sampled_from([model, model.head]) | st.sampled_from(list(model.modules()))))
    name = draw(st.sampled_from([name for name in attributes if "hooks" not in name]))
    attributes[name] = altered(draw, attributes[name], values | st.sampled_from(TENSORS))
    torch.save({"model": model}, path)
    check(models.load, path)


def pickle_bytes(draw, path):
    """With new checksums, so that the damage reaches the unpickler."""
    with (
        zipfile.ZipFile(saved({"model": models.build(CONFIG)})) as source,
        zipfile.ZipFile(path, "w") as target,
    ):
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, garbled(draw, content) if name.endswith("data.pkl") else content)
    check(models.load, path)


def archive_bytes(draw, path):
    content = saved({"model": models.build(CONFIG)}).getvalue()
    path.write_bytes(content[:-1500] + garbled(draw, content[-1500:]))  # the directory
    check(models.load, path)


@pytest.mark.parametrize(
    "damage",
    [yaml_text, yaml_values, yaml_rows, plain_checkpoint, pickled_attributes, pickle_bytes, archive_bytes],
)
def test_a_damaged_file(damage, path):
    examples(20)(damage)(path)
