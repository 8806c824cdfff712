import socket

import pytest
import torch
import train

from tests.support.programs import finish, last_checkpoint, start
from yolo_kernels.training import results

# A thread of gloo's that is still there at exit aborts the process, but only now and then.
TRAIN_AND_LEAVE_NO_THREADS = """
import pathlib, train

train.main()
assert not [name for name in pathlib.Path("/proc/self/task").glob("*/comm") if "gloo" in name.read_text()]
"""


def run_two_ranks(arguments):
    """Start train.py as torchrun does, but with a store that listens on the loopback interface alone."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    with socket.socket() as probe:
        if probe.connect_ex((host, port)):
            pytest.skip("the loopback interface is down")
    listening = {"master_listen_fd": listener.detach(), "use_libuv": False}  # torch 2.6's libuv takes none
    store = torch.distributed.TCPStore(host, port, is_master=True, **listening)
    environment = {
        "MASTER_ADDR": host,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }
    program = "-c", TRAIN_AND_LEAVE_NO_THREADS, *arguments
    return finish(*(start(*program, RANK=rank, LOCAL_RANK=rank, **environment) for rank in "01"))


@pytest.mark.parametrize("synchronised", [True, False])
def test_two_ranks_against_one_process(synchronised, flags, hyp_file, tmp_path):
    # The loss averages over each process's own matches, so the boxes must stay put for the two to be equal.
    hyp = hyp_file(mosaic=0, scale=0, translate=0, fliplr=0, warmup_epochs=0)
    arguments = flags("--hyp", hyp, "--epochs", 3)
    outcomes = run_two_ranks([*arguments, "--sync-bn"] if synchronised else arguments)
    assert [(status, output.count("Epoch 3/3")) for status, output in outcomes] == [(0, 1), (0, 0)], outcomes
    assert not (tmp_path / "exp2").exists()
    history = train.main([*arguments, "--name", "alone"])
    together, alone = (last_checkpoint(tmp_path / name) for name in ("exp", "alone"))

    def assert_same_weights():
        torch.testing.assert_close(together["weights"], alone["weights"], rtol=1e-4, atol=1e-5)

    if synchronised:
        assert_same_weights()
        for row, expected in zip(together["training"]["history"], history, strict=True):
            assert [row[key] for key in results.LOSSES] == pytest.approx(
                [expected[key] for key in results.LOSSES], 1e-5
            )
    else:
        with pytest.raises(AssertionError, match="not close"):
            assert_same_weights()
