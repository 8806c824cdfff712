"""Which files the build compiles, and where it lets the compiler fuse multiply-adds."""

import pytest
import torch

import setup
from yolo_kernels.conv.cpu import CpuConv
from yolo_kernels.kernels import loading
from yolo_kernels.kernels.arguments import Normalization
from yolo_kernels.kernels.convolver import Geometry, Operand, OutputGrad, Result

PLAIN = Normalization(None, None, None, None, 0.0, 0, 0.0)


def flags_by_file():
    commands = setup.compile_commands(None, ["baseline"]).values()
    return {source.relative_to(setup.SOURCES).as_posix(): command for source, command in commands}


def test_every_source_has_an_object_of_its_own():
    on_disk = {path.relative_to(setup.SOURCES).as_posix() for path in setup.SOURCES.rglob("*.cpp")}
    assert flags_by_file().keys() == on_disk
    assert set(setup.sources("cuda/**/*.cu").values()) == set(setup.SOURCES.rglob("*.cu"))


def test_only_files_whose_results_pick_no_branch_may_fuse():
    assert all((setup.SOURCES / place).exists() for place in setup.FUSED_MULTIPLY_ADD)
    unfused = {name for name, flags in flags_by_file().items() if "-ffp-contract=off" in flags}
    names = (
        "box_iou",
        "build_targets",
        "decode",
        "decode_distances",
        "nms",
        "pool",
        "loss/detection_loss",
        "aligned_loss/assignment",
        "threads/run_tasks",
        "digest",
        "frozen/head",
        "frozen/network",
        "warp/warp",
    )
    assert unfused == {f"cpu/{name}.cpp" for name in names}


@pytest.mark.parametrize("instruction_set", ["avx512", "avx2"])
@pytest.mark.parametrize("groups", [1, 2])
def test_the_built_convolutions_fuse(instruction_set, groups):
    """With a = 1 + 2^-13, -1 + a * a is 2^-12 + 2^-26, and rounding the product loses the second term."""
    backend = CpuConv(loading.cpu(instruction_set).kernels or pytest.skip("this processor lacks it"))
    a, fused = 1 + 2**-13, 2**-12 + 2**-26

    def row(*values, channels=groups):
        return torch.tensor(values).view(1, 1, -1, 1).repeat(1, 1, 1, channels).permute(0, 3, 1, 2)

    out, weight = row(0.0), torch.tensor([1.0, a]).repeat(groups, 1, 1, 1)
    geometry = Geometry((1, 2), (1, 1), (0, 0), groups=groups)
    backend.convolve([Operand(row(-1.0, a))], weight, geometry, [Result(out, PLAIN)])
    assert (out == fused).all()

    # A depthwise wgrad has four chains of sums, so the two terms stand four pixels apart.
    x, grad_out = row(-1.0, 0, 0, 0, a), row(1.0, 0, 0, 0, a)
    output_grad, pointwise = OutputGrad(x, grad_out, PLAIN, None, None, 0), geometry._replace(kernel=(1, 1))
    _, grad_weight = backend.convolve_backward(
        [Operand(x)], None, weight[..., :1], pointwise, [output_grad], [None], True
    )
    assert (grad_weight == fused).all()
