import pytest
import torch
from torch import nn

from yolo_kernels import models

from .support import ANCHORS, small_config

TEXT = """\
# Détecteur
nc: 2
depth_multiple: 0.5
width_multiple: 0.5
anchors:
  - [10,13, 16,30]
backbone:
  [[-1, 1, Conv, [20, 3, 2]],
   [-1, 4, C3, [32, False]]]
head:
  [[-1, 1, nn.Upsample, [None, 2, 'nearest']],
   [[-1], 1, Detect, [nc, anchors]]]
"""
SAVED_FORMS = {
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "BOM": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "Latin-1": TEXT.encode("latin-1"),
    "tabs": TEXT.replace("  ", "\t").replace(": ", ":\t").encode(),
    "no-break spaces": TEXT.replace(" ", "\xa0").encode(),
    "blank lines": TEXT.replace("\n", "\n\n").encode(),
    "quoted": TEXT.replace("2\n", "'2'\n").replace("0.5", '"0.5"').replace("False", "'False'").encode(),
    "other spellings": TEXT.replace("None", "null").replace("False", "no").replace("0.5", "5e-1").encode(),
    "whole floats": TEXT.replace("nc: 2", "nc: 2.0").encode(),
}
ALIAS_BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


def build_file(folder, content):
    path = folder / "modèle.yaml"
    path.write_bytes(content)
    return models.build(path)


def test_a_file_is_scaled(tmp_path):
    model = build_file(tmp_path, TEXT.encode())
    assert model.model[0].conv.out_channels == 16
    assert [block.add for block in model.model[1].m] == [False, False]
    assert model.stride.tolist() == [1]


@pytest.mark.parametrize("content", SAVED_FORMS.values(), ids=SAVED_FORMS)
def test_files_as_people_save_them(content, tmp_path):
    assert build_file(tmp_path, content).yaml == build_file(tmp_path, TEXT.encode()).yaml


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is a mapping with the keys"),
        (b"nc: [1,\nhead: }", "not valid YAML"),
        (b"\x00\x01\x02", "not valid YAML"),
        (b"PK\x03\x04", "`load` reads checkpoints"),
        (b"nc: 80\nnames: [cat]", "has no depth_multiple, width_multiple, anchors, backbone, head"),
        (b"#" * 2_000_000, "1,048,576 bytes"),
        (b"a: " + b"[" * 20 + b"]" * 20, "16 levels of nesting"),
        (b"a: " + b"[" * 1000, "16 levels of nesting"),
        (ALIAS_BOMB.encode(), "100,000 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(content, message, tmp_path):
    with pytest.raises(ValueError, match=f"modèle.yaml: .*{message}"):
        build_file(tmp_path, content)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(FileNotFoundError, match="'yolov5z' is neither a file nor one of yolov5n, yolov5s"):
        models.build("yolov5z")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([-1, 1, "C3TRX", [16]], "unknown module 'C3TRX'; the closest are C3TR"),
        ([-1, 1, "print('ran')", []], "unknown module"),
        ([-1, 1, "Conv", [16, "print('ran')"]], "unknown activation"),
        ([-1, 1, "C3", [16, "Flase"]], "the argument 'Flase'"),
        ([-1, 1, "Conv"], "a row must be"),
        ([-1, 1, "Conv", []], "the width must be"),
        ([-1, 1, "Conv", [10**6]], "the width must be a whole number from 1 to 32,768"),
        ([-1, 1, "Conv", [16, 3, 1, 1, 5]], "divisible by groups"),
        ([-1, 1, "SPPF", [16, 5, 1, 1]], "positional arguments"),
        ([-1, 1, "SPPF", [16, 4]], "Sizes of tensors must match"),
        ([-1, 2, "Conv", [32]], "channels"),
        ([-1, 1, "SPP", [16, [5] * 33]], "limit of 32 items in an argument"),
        ([-1, 0, "Conv", [16]], "number must be"),
        ([-1, 2000, "C3", [16]], "limit of 2,000 blocks"),
        ([1, 1, "Conv", [16]], "from must be a whole number from -1 to 0, not 1"),
        ([[-1, 0], 1, "Conv", [16]], "Conv reads from one layer"),
        ([-1, 1, "Concat", [1]], "Concat reads from a list"),
        ([[-1], 1, "Detect", ["nc", "anchors"]], "the last row, and no other"),
    ],
)
def test_a_bad_row_is_named(row, message, capsys):
    with pytest.raises(ValueError, match=f"^row 1, .*{message}"):
        models.build(small_config(row))
    assert "ran" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"nc": 0}, "nc must be a whole number"),
        ({"nc": True}, "nc must be a whole number"),
        ({"width_multiple": "wide"}, "width_multiple must be a positive number"),
        ({"depth_multiple": float("nan")}, "depth_multiple must be a positive number"),
        ({"activation": "nn.PReLU()"}, "unknown activation"),
        ({"anchors": ANCHORS[:1]}, "reads 2 levels, but there are anchors for 1"),
        ({"anchors": [[1, 2], [3, 4, 5, 6]]}, "the same number of anchors"),
        ({"anchors": [[1, 2, 3], [4, 5, 6]]}, r"number of \(width, height\) anchors"),
        ({"anchors": [[1, -2], [3, 4]]}, "positive numbers"),
        ({"backbone": [[-1, 1, "Conv", [32768, 999]]]}, "1,000,000,000 parameters"),
    ],
)
def test_a_bad_key_is_named(keys, message):
    with pytest.raises(ValueError, match=message):
        models.build(small_config(**keys))


def test_anchors_are_put_in_the_order_of_the_strides():
    head = models.build(small_config(anchors=ANCHORS[::-1])).head
    assert (head.anchors * head.stride[:, None, None]).flatten(1).tolist() == ANCHORS


def test_the_activation_key_sets_only_the_default_of_its_own_model():
    rows = [[-1, 1, "Conv", [16, 1, 1, None, 1, 1, choice]] for choice in ("nn.SiLU()", False)]
    model = models.build(small_config(*rows, activation="nn.LeakyReLU(negative_slope=0.2)"))
    assert [type(layer.act) for layer in model.model[:3]] == [nn.LeakyReLU, nn.SiLU, nn.Identity]
    assert model.model[0].act(torch.tensor(-5.0)) == -1
    assert isinstance(models.build(small_config()).model[0].act, nn.SiLU)
