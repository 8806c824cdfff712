import numpy
import pytest
import val

import yolo_kernels as yk
from tests.support.programs import PROGRAMS, finish, start, words
from yolo_kernels.training.scoring import score


@pytest.fixture
def run(data_file, config_file, tmp_path):
    def save_and_score(*flags, names=("a", "b")):
        model = yk.models.build(config_file, nc=len(names))
        model.names = list(names)
        yk.models.save(model, tmp_path / "model.pt")
        settings = "--img", 64, "--workers", 0, "--device", "cpu"
        return val.main(words("--data", data_file, "--weights", tmp_path / "model.pt", *settings, *flags))

    return save_and_score


def test_coco128(data, tmp_path):
    (tmp_path / "coco128.yaml").write_text(f"path: {data / 'coco128'}\nval: images/train2017\nnc: 80")
    flags = words("--data", tmp_path / "coco128.yaml", "--weights", data / "yolov5n.pt", "--workers", 0)
    fused, stock = val.main(flags)[0], val.main([*flags, "--no-fused"])[0]
    assert fused.boxes == 929
    assert fused[2:] == pytest.approx((0.545, 0.350), abs=0.01)
    assert fused[2:] == pytest.approx(stock[2:], abs=0.001)


def test_scores_worked_out_by_hand():
    labels = [numpy.array([[0, 0, 0, 0.5, 0.5], [2, 0.5, 0.5, 1, 1]]), numpy.empty((0, 5))]
    detections = [
        numpy.array(
            [[0, 0, 0.5, 0.36, 0.8, 0], [0, 0, 1, 1, 0.9, 1]]
        ),  # an IoU of 0.72; a class with no labels
        numpy.array([[0, 0, 0.5, 0.5, 0.9, 0]]),  # a false alarm that ranks first
    ]
    expected = [("all", 2, 0.25, 0.125), ("a", 1, 0.5, 0.25), ("c", 1, 0, 0)]
    assert score(detections, labels, "abc") == [pytest.approx(row) for row in expected]
    assert score([numpy.empty((0, 6))] * 2, labels, "abc")[0] == ("all", 2, 0, 0)


def test_more_than_a_hundred_boxes_in_a_picture_count():
    lefts = numpy.arange(150)[:, None] / 150
    boxes = lefts * (1, 0, 1, 0) + (0, 0, 0.005, 1)
    detections = numpy.hstack([boxes, 1 - lefts, 0 * lefts])
    assert score([detections], [numpy.hstack([0 * lefts, boxes])], "a")[0] == pytest.approx(
        ("all", 150, 1, 1)
    )


@pytest.mark.parametrize("flags", [[], ["--augment"], ["--half"], ["--task", "train"]])
def test_names_are_shown_as_they_are(flags, run, capsys):
    assert [row[:2] for row in run(*flags)] == [("all", 16), ("[red]", 8), (":smile:", 8)]
    output = capsys.readouterr().out
    assert "[red]" in output
    assert ":smile:" in output


def test_a_name_cannot_steer_the_terminal(run, data_file, capsys):
    data_file.write_text('val: images\nnames: ["\\e[2J", b]')
    run()
    assert r"\x1b[2J" in capsys.readouterr().out


def test_the_classes_must_be_the_models(run):
    with pytest.raises(ValueError, match=r"the model has 3 classes, but .*data\.yaml has 2"):
        run(names="abc")
    with pytest.raises(ValueError, match="must be in the model's order"):
        run(names=[":smile:", "[red]"])
    assert run("--single-cls", names="abc")[1][:2] == ("item", 16)


def test_bad_input_gets_a_message_and_no_traceback(data_file):
    [(status, output)] = finish(start(PROGRAMS / "val.py", "--data", data_file, "--weights", data_file))
    assert (status, output.count("\n")) == (1, 1)
    assert output.startswith(f"error: {data_file}: this is a YAML file, not a checkpoint")
