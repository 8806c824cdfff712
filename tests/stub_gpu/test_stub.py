"""The stub must refuse what a GPU would."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import yolo_kernels as yk
from tests import stub_gpu
from yolo_kernels.cuda_graphs.recording import new_stream, record

pytestmark = pytest.mark.stub_gpu


def in_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def test_launches_fills_and_waits_are_counted():
    x = torch.empty(2, 8, 4, 4, device="cuda")
    boxes = torch.empty(5, 4, device="cuda")
    yk.ops.box_iou(boxes, boxes), yk.ops.sppf_pool(x)
    with stub_gpu.counting() as counts:
        (x + 1).zero_().cpu()
        yk.ops.box_iou(boxes, boxes), yk.ops.sppf_pool(x)
    assert (counts.launches, counts.fills, counts.waits, counts.compiled) == (5, 1, 1, 0)
    assert [name for name in counts.kernels if "iou" in name], "our CUDA kernel is launched"
    assert set(counts.kernels) & set(stub_gpu.counts().compiled_kernels), "our Triton kernel is launched"


def test_small_copies_carry_values_and_kernels_write_zeros():
    x = torch.arange(1.0, 4.0).cuda()
    assert x.clone().tolist() == [1, 2, 3]
    assert (x + 1).tolist() == [0, 0, 0], "it has the block that the clone had"


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.cuda.current_stream().wait_stream(torch.cuda.default_stream()),
        lambda x: torch.cuda.Stream().wait_stream(torch.cuda.current_stream()),
    ],
)
def test_what_cuda_forbids_fails_a_capture(work):
    x = torch.empty(2, device="cuda")
    with pytest.raises(RuntimeError, match="captur"):
        record(lambda: work(x + 1), new_stream(x.device))


def test_other_threads_work_beside_a_capture():
    x = torch.empty(2, device="cuda")
    with stub_gpu.counting() as counts:
        graph, _ = record(lambda: (x + 1, in_thread(lambda: x.cpu())), new_stream(x.device))
        graph.replay()
    assert (counts.captured, counts.replays, counts.kernels["memcpy"]) == (1, 1, 1)


def test_memory_runs_out():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.cuda.mem_get_info()[1] + 1, dtype=torch.uint8, device="cuda")


def test_options_reach_a_script_and_its_children(tmp_path):
    child = "import torch; print(torch.cuda.get_device_capability(), torch.cuda.mem_get_info()[1] >> 20)"
    script = tmp_path / "parent.py"
    script.write_text(
        f"import subprocess, sys; print(sys.argv[1:]); subprocess.run([sys.executable, '-c', {child!r}])"
    )
    command = stub_gpu.command("--sm", 86, "--memory", 700, script, "--sm", "x")
    assert sorted(subprocess.check_output(command, text=True).splitlines()) == ["(8, 6) 700", "['--sm', 'x']"]
