import csv
import math

import compare
import pytest
import torch
import train
import val
import yaml
from PIL import Image

import yolo_kernels as yk
from tests.support.programs import last_checkpoint, words
from tests.support.tensors import assert_same_bits
from yolo_kernels.runtime.dispatch import Op
from yolo_kernels.training import results, scoring
from yolo_kernels.training.options import choose_device


def losses(history):
    return [row[key] for row in history for key in results.LOSSES]


def test_it_learns_and_val_agrees(flags, hyp_file, data_file, tmp_path):
    hyp = hyp_file(mosaic=0, scale=0, translate=0, warmup_epochs=0, lr0=0.02, obj=50, cls=20, box=0.5)
    arguments = flags("--hyp", hyp, "--epochs", 120, "--batch-size", 8, "--optimizer", "Adam", "--noval")
    history = train.main([argument for argument in arguments if argument != "--noplots"])
    assert history[-1][results.MAP50] > 0.9

    run = tmp_path / "exp"
    overall = val.main(
        words("--data", data_file, "--weights", run / "weights/best.pt", "--img", 64, "--device", "cpu")
    )[0]
    assert overall.map50_95 == pytest.approx(history[-1][results.MAP50_95], abs=1e-3)
    rows = list(csv.DictReader((run / "results.csv").read_text().splitlines()))
    assert [{key: float(text) for key, text in row.items() if text} for row in rows] == history
    assert Image.open(run / "results.png").size == (1400, 300)


def test_fused_and_stock_learn_the_same_on_bccd(bccd, data, tmp_path):
    settings = yaml.safe_load(bccd.read_text())
    pictures = sorted((data / "bccd/JPEGImages").iterdir())[:16]
    (tmp_path / "few.txt").write_text("\n".join(map(str, pictures)))
    bccd.write_text(yaml.safe_dump(settings | dict.fromkeys(("train", "val"), str(tmp_path / "few.txt"))))
    sizes = "--img", 128, "--batch-size", 8, "--epochs", 4, "--workers", 0, "--device", "cpu", "--seeds", 0
    histories = compare.main(
        words("--data", bccd, "--weights", data / "yolov5n.pt", "--project", tmp_path, *sizes)
    )
    assert losses(histories["fused"][0]) == pytest.approx(losses(histories["stock"][0]), rel=1e-5)
    assert histories["fused"][0][-1]["train/box_loss"] < histories["fused"][0][0]["train/box_loss"]
    assert (tmp_path / "exp/curves.png").is_file()


@pytest.mark.parametrize("fused", [True, False])
def test_no_fused_runs_no_kernel(fused, flags, monkeypatch):
    ran = set()

    def record(op, *arguments, choose=Op.select):
        backend = choose(op, *arguments)
        if backend.kernels:
            ran.add(op.name)
        return backend

    monkeypatch.setattr(Op, "select", record)
    train.main(flags() if fused else flags("--no-fused"))
    assert ran >= {"batch_norm_act", "pool", "head_loss"} if fused else not ran


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_mixed_precision(precision, flags, tmp_path):
    mixed, full = losses(train.main(flags("--amp", precision))), losses(train.main(flags()))
    assert mixed != full
    assert mixed == pytest.approx(full, rel=0.02)
    assert bool(last_checkpoint(tmp_path / "exp")["training"]["trainer"]["scaler"]) == (precision == "fp16")


@pytest.mark.gpu
def test_on_a_gpu(flags):
    expected = losses(train.main(flags()))
    assert losses(train.main(flags("--device", 0, "--workers", 2))) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(("extra", "remaining"), [([], 1 / 3), (["--cos-lr"], 1 / 4)])
def test_warm_up_and_schedule(extra, remaining, flags, tmp_path):
    train.main(flags("--epochs", 3, "--noval", *extra))
    groups = last_checkpoint(tmp_path / "exp")["training"]["trainer"]["optimizer"]["param_groups"]
    rate, warmed = 0.01 * (0.01 + 0.99 * remaining), 5 / 100
    expected = [rate * warmed, rate * warmed, 0.1 + (rate - 0.1) * warmed]
    assert [group["lr"] for group in groups] == pytest.approx(expected)
    assert [group["weight_decay"] for group in groups] == [0.0005, 0, 0]
    assert groups[0]["momentum"] == pytest.approx(0.8 + 0.137 * warmed)


def test_the_checkpoint_holds_the_moving_average(flags, config_file, tmp_path):
    start = yk.models.build(config_file).state_dict()  # from seed 0, as the run is
    train.main(flags("--epochs", 1, "--batch-size", 8))
    saved, key = last_checkpoint(tmp_path / "exp"), "model.0.bn.running_mean"
    decay = 0.9999 * (1 - math.exp(-1 / 2000))
    expected = (1 - decay) * saved["training"]["trainer"]["weights"][key] + decay * start[key]
    torch.testing.assert_close(saved["weights"][key], expected, rtol=1e-5, atol=0)


def test_fine_tuning_to_other_classes_with_frozen_layers(flags, config_file, tmp_path):
    before = yk.models.build(config_file, nc=5)
    before.head.anchors *= 1.25
    yk.models.save(before, tmp_path / "five.pt")
    train.main(flags("--cfg", "", "--weights", tmp_path / "five.pt", "--freeze", 2, "--seed", 1))
    after = yk.models.load(tmp_path / "exp/weights/last.pt")
    assert (after.nc, after.names) == (2, ["[red]", ":smile:"])
    assert_same_bits(after.head.anchors, before.head.anchors)
    assert_same_bits(list(after.model[:2].parameters()), list(before.model[:2].parameters()))
    assert 0 < (after.model[2].cv1.conv.weight - before.model[2].cv1.conv.weight).abs().max() < 0.01

    yk.models.save(before.fuse(), tmp_path / "five.pt")
    with pytest.raises(ValueError, match="folded, so it cannot be trained"):
        train.main(flags("--weights", tmp_path / "five.pt"))


@pytest.mark.parametrize("nc", [2, 5])
def test_fine_tuning_keeps_a_pruned_models_layers(nc, flags, config_file, tmp_path):
    pruned = yk.models.build(config_file, nc=nc)
    pruned.model[4].conv, pruned.model[4].bn = torch.nn.Conv2d(16, 5, 3, 2, 1), torch.nn.BatchNorm2d(5)
    pruned.head.m[1] = torch.nn.Conv2d(5, 2 * (5 + nc), 1)
    yk.models.save(pruned, tmp_path / "pruned.pt")
    train.main(flags("--cfg", "", "--weights", tmp_path / "pruned.pt", "--epochs", 1))
    after = yk.models.load(tmp_path / "exp/weights/last.pt")
    assert after.head.m[1].weight.shape == (14, 5, 1, 1)
    assert 0 < (after.model[4].conv.weight - pruned.model[4].conv.weight).abs().max() < 0.01


def test_placeholder_anchors_are_fitted_to_the_boxes(flags, hyp_file, tmp_path):
    train.main(flags("--hyp", hyp_file(anchors=1)))
    head = yk.models.load(tmp_path / "exp/weights/last.pt").head
    pixels = head.anchors[:, 0] * head.stride[:, None]
    torch.testing.assert_close(pixels, torch.tensor([[16.0, 24], [24, 18]]), rtol=0.05, atol=0)
    with pytest.raises(ValueError, match="anchors are placeholders"):
        train.main(flags("--hyp", hyp_file(anchors=1), "--noautoanchor"))


@pytest.mark.parametrize(
    "extra",
    [
        ["--iou", "giou"],
        ["--label-smoothing", 0.2],
        ["--optimizer", "AdamW"],
        ["--single-cls"],
        ["--seed", 1],
    ],
)
def test_an_option_changes_the_run(extra, flags):
    assert losses(train.main(flags("--noval", *extra))) != losses(train.main(flags("--noval")))


def test_a_built_in_model_by_name(flags, tmp_path, capsys):
    train.main(flags("--cfg", "yolov5n6", "--img", 100, "--epochs", 1))
    assert "stride, 64, so it becomes 128" in capsys.readouterr().out
    assert yk.models.load(tmp_path / "exp/weights/best.pt").stride.tolist() == [8, 16, 32, 64]


def test_patience(flags, monkeypatch, tmp_path):
    scores = iter([0.1, 0.3, 0.2, 0.25, 0.9])
    monkeypatch.setattr(scoring, "score", lambda *_: [scoring.Score("all", 1, 0, next(scores))])
    assert len(train.main(flags("--epochs", 9, "--patience", 2))) == 4
    best = torch.load(tmp_path / "exp/weights/best.pt")["weights"]
    assert not torch.equal(
        best["model.0.bn.bias"], last_checkpoint(tmp_path / "exp")["weights"]["model.0.bn.bias"]
    )


def test_an_earlier_run_is_left_alone_and_a_seed_repeats_it(flags, tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "exp").rglob("*")}

    first, before = train.main(flags()), files()
    assert train.main(flags("--cache")) == first
    assert files() == before
    assert_same_bits(
        last_checkpoint(tmp_path / "exp2")["weights"], last_checkpoint(tmp_path / "exp")["weights"]
    )


def test_divergence_stops_the_run_and_keeps_the_checkpoint_finite(flags, hyp_file, tmp_path):
    with pytest.raises(ValueError, match="stopped being finite in epoch 2"):
        train.main(flags("--hyp", hyp_file(lr0=1e30, warmup_epochs=0), "--batch-size", 8, "--noval"))
    assert all(tensor.isfinite().all() for tensor in last_checkpoint(tmp_path / "exp")["weights"].values())


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--device", 99], "--device 99 is not available"),
        (["--freeze", 6], "--freeze must name some but not all of the layers 0 to 5"),
        (["--sync-bn", "--no-fused"], "needs GPUs"),
        (["--resume"], "there is no run to resume"),
    ],
)
def test_a_bad_option_starts_no_run(extra, message, flags, tmp_path):
    with pytest.raises(ValueError, match=message):
        train.main(flags(*extra))
    assert not (tmp_path / "exp").exists()


def test_each_process_takes_its_gpu(monkeypatch):
    selected = []
    for name, stand_in in (
        ("is_available", lambda: True),
        ("device_count", lambda: 4),
        ("set_device", selected.append),
    ):
        monkeypatch.setattr(torch.cuda, name, stand_in)
    assert [choose_device(name).index for name in ("", "cuda", "cuda:2")] == [0, 0, 2]
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 2"):
        choose_device("2,3")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert [choose_device(name) for name in ("", "2,3")] == selected[3:]
    assert [device.index for device in selected[3:]] == [1, 3]
