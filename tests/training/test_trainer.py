"""The training step's graphs and fused optimiser."""

import pytest
import torch
import train
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.programs import last_checkpoint
from tests.support.twins import assert_agree
from yolo_kernels.runtime.dispatch import TransparentMode
from yolo_kernels.training.trainer import Trainer


@pytest.mark.parametrize("precision", ["off", "fp16"])
def test_graphs_leave_a_run_as_it_was(graphs, precision, flags, hyp_file, tmp_path, monkeypatch):
    device = "0" if graphs.device.type == "cuda" else "cpu"
    arguments = flags(
        "--device", device, "--amp", precision, "--hyp", hyp_file(warmup_epochs=0), "--epochs", 3
    )
    train.main(arguments)
    # The step has two graphs and scoring has one. The replays include those that check a new graph.
    assert (graphs.captures, graphs.replays) == (3, 14)
    monkeypatch.setenv("YOLO_KERNELS_GRAPHS", "0")
    train.main([*arguments, "--name", "eager"])
    graphed, eager = (last_checkpoint(tmp_path / name)["weights"] for name in ("exp", "eager"))
    assert_agree(graphed, eager, graphs.device, precision == "fp16")


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
def test_a_step_never_reads_a_tensor(optimizer, flags, monkeypatch):
    operators = set()

    class Listing(TorchDispatchMode, TransparentMode):
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            operators.add(function)
            return function(*args, **(kwargs or {}))

    def step(*arguments, step=Trainer.step):
        with Listing():
            return step(*arguments)

    monkeypatch.setattr(Trainer, "step", step)
    train.main(flags("--amp", "fp16", "--optimizer", optimizer))
    assert any("_fused_" in str(operator) for operator in operators)
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert not [operator for operator in operators if waiting & set(operator.tags)]


def test_an_overflow_in_the_first_step_leaves_no_rubbish(flags, tmp_path, monkeypatch):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *args, **kwargs: scaler(*args, 2.0**60, **kwargs))
    torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN
    try:
        train.main(flags("--amp", "fp16"))
    finally:
        torch.use_deterministic_algorithms(False)
    state = last_checkpoint(tmp_path / "exp")["training"]["trainer"]["optimizer"]["state"]
    assert state and not any(entry["momentum_buffer"].any() for entry in state.values())


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
def test_a_run_that_had_an_unfused_optimiser_resumes(optimizer, flags, tmp_path):
    train.main(flags("--amp", "fp16", "--optimizer", optimizer))
    saved = last_checkpoint(tmp_path / "exp")
    saved["training"]["options"]["epochs"] = 3
    saved["training"]["options"].pop("recompute", None)
    for group in saved["training"]["trainer"]["optimizer"]["param_groups"]:
        group["fused"] = None
    torch.save(saved, path := tmp_path / "exp/weights/last.pt")
    assert len(train.main(["--resume", str(path)])) == 3


def test_recompute_keeps_less_and_learns_the_same(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("yolo_kernels.capture.stages._LEAST_VALUES_PER_WEIGHT", 0)

    def kept_bytes(*more):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            train.main(flags("--amp", "fp16", *more))  # in the other dtypes, a CPU recomputes by default
        return sum(sizes)

    assert kept_bytes("--recompute") < kept_bytes()
    torch.testing.assert_close(*(last_checkpoint(tmp_path / name)["weights"] for name in ("exp", "exp2")))
    with pytest.raises(ValueError, match="--recompute needs the fused ops"):
        train.main(flags("--recompute", "--no-fused"))
