import signal

import pytest
import train

from tests.support.programs import finish, last_checkpoint, start, words
from tests.support.tensors import assert_same_bits

KILLED_IN_THE_THIRD_EPOCH = """
import os, signal, train
from yolo_kernels.training.trainer import Trainer

def step(trainer, number, *batch, step=Trainer.step):
    if number == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    return step(trainer, number, *batch)

Trainer.step = step
train.main()
"""


def test_a_killed_run_resumes_to_the_same_bits(flags, tmp_path):
    arguments = flags("--epochs", 4, "--amp", "fp16")
    [(status, output)] = finish(start("-c", KILLED_IN_THE_THIRD_EPOCH, *arguments))
    assert status == -signal.SIGKILL, output
    state = last_checkpoint(tmp_path / "exp")["training"]
    assert len(state["history"]) == 2
    # Version 1 of the checkpoint format, which later releases must go on resuming from.
    assert set(state) == {"options", "history", "trainer"}
    assert set(state["trainer"]) == {"weights", "optimizer", "scaler", "updates"}

    resume = words("--resume", "--project", tmp_path)
    with pytest.raises(ValueError, match="a resumed run keeps its --epochs, which is 4"):
        train.main([*resume, "--epochs", "9"])
    assert train.main(resume) == train.main([*arguments, "--name", "unbroken"])
    resumed, unbroken = (last_checkpoint(tmp_path / name) for name in ("exp", "unbroken"))
    assert_same_bits(resumed["weights"], unbroken["weights"])
    assert resumed["training"]["trainer"]["scaler"] == unbroken["training"]["trainer"]["scaler"]
    assert (tmp_path / "exp/results.csv").read_text() == (tmp_path / "unbroken/results.csv").read_text()


@pytest.mark.parametrize(("name", "message"), [("last.pt", "is finished"), ("best.pt", "no training state")])
def test_what_cannot_be_resumed(name, message, flags, tmp_path):
    train.main(flags("--epochs", 1))
    with pytest.raises(ValueError, match=message):
        train.main(words("--resume", tmp_path / "exp/weights" / name))
