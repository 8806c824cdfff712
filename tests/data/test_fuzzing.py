"""A damaged data or label file is either read into sound values, or refused by a ValueError that names it."""

import pytest
import yaml

from tests.support.fuzzing import altered, garbled, read_or_refused
from tests.support.programs import LINES, NAMES, XML
from tests.support.strategies import examples
from yolo_kernels.data.data_file import DataFile
from yolo_kernels.data.labels import read_labels
from yolo_kernels.data.settings import read_hyperparameters

SETTINGS = {"path": ".", "train": ["images"], "nc": 2, "names": {0: "chat", 1: "chèvre"}}


def check_data_file(path):
    if data := read_or_refused(DataFile, path):
        assert {type(name) for name in data.names} == {str}
        if not set(path.read_bytes()) & set(b"/~\\"):  # which could lead out of the test's folder
            assert read_or_refused(lambda _: data.pictures("train"), path) != []


def check_labels(path):
    if result := read_or_refused(lambda path: read_labels(path, NAMES, (64, 48)), path):
        for category, left, top, right, bottom in result[0].tolist():
            assert category in (0, 1) and 0 <= left < right <= 1 and 0 <= top < bottom <= 1


def data_text(draw, path):
    path.write_bytes(garbled(draw, yaml.safe_dump(SETTINGS, allow_unicode=True).encode()))
    check_data_file(path)


def data_values(draw, path):
    settings = {key: value for key, value in SETTINGS.items() if key != "names"}
    for each in (SETTINGS, settings):
        path.write_text(yaml.safe_dump(altered(draw, each)))
        check_data_file(path)


def picture_list(draw, path):
    path.write_text("nc: 2\ntrain: list.txt")
    path.with_name("list.txt").write_bytes(garbled(draw, b"images/0.png\n~/../images/1.png\n"))
    read_or_refused(lambda _: DataFile(path).pictures("train"), path.with_name("list.txt"))


def hyperparameters(draw, path):
    path.write_bytes(garbled(draw, b"lr0: 0.01\nfliplr: 0.5\n"))
    values = read_or_refused(lambda path: read_hyperparameters(path, ["lr0", "fliplr"]), path)
    assert all(0 <= value < float("inf") for value in (values or {}).values())


def text_labels(draw, path):
    path.with_name("a.txt").write_bytes(garbled(draw, LINES.encode()))
    check_labels(path.with_name("a.txt"))


def xml_labels(draw, path):
    path.with_name("a.xml").write_bytes(garbled(draw, XML.encode()))
    check_labels(path.with_name("a.xml"))


@pytest.mark.parametrize(
    "damage", [data_text, data_values, picture_list, hyperparameters, text_labels, xml_labels]
)
def test_a_damaged_file(damage, data_file):
    examples(60)(damage)(data_file)
