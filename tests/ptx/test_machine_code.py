"""What ptxas makes of the kernels for an H100."""

from unittest import mock

import pytest
import torch

from tests.ptx import process
from tests.support.backends import skip_unless_triton_is_checked
from tests.support.layers import Arguments, Layer, Part
from yolo_kernels.kernels import loading

skip_unless_triton_is_checked()
card, sass = pytest.importorskip("tests.ptx.card"), pytest.importorskip("tests.ptx.sass")
plans = pytest.importorskip("yolo_kernels.kernels.triton.conv.plans")

BUDGET = 20  # instructions per element moved, above which an H100 is no longer bound by memory


def launched_by(method, layer):
    given, kernels = Arguments(layer, (1, 32, 32), torch.float16, "cpu"), loading.triton().kernels
    arguments = {"convolve": given.inference, "convolve_with_stats": given.training}.get(
        method, given.backward
    )
    with card.launching() as launched:
        getattr(kernels, method)(*arguments())
    return launched


def launch_without_waits(method):
    """YOLOv5n's second layer, tiled as if there were no hazard."""
    uncached = {name: getattr(plans, name).__wrapped__ for name in ("training", "weight_gradient")}
    with (
        mock.patch.multiple(plans, **uncached),
        mock.patch.object(plans.tiling, "_hazard_free", lambda chip, tile, _: tile),
    ):
        launched_by(method, Layer([Part(16)], [Part(32)], 3, 2))


@pytest.mark.parametrize("method", ["convolve_with_stats", "convolve_backward"])
def test_the_scan_finds_the_hazard_that_the_tiling_avoids(method):
    with pytest.raises(sass.HazardError):
        process.run(90, launch_without_waits, method)


def instructions_per_pixel(method, layer):
    """Summed over the threads of the layer's one product kernel."""
    tiles = []

    def launch(kernel, grid, tile, scalars, stock=plans._launch):
        tiles.append(tile)
        return stock(kernel, grid, tile, scalars)

    uncached = {
        name: getattr(plans, name).__wrapped__ for name in ("inference", "training", "weight_gradient")
    }
    with mock.patch.multiple(plans, _launch=launch, **uncached):
        [kernel] = [kernel for kernel in launched_by(method, layer) if "mma" in kernel.ptx]
    [tile] = tiles
    return sass.loop_length(kernel.machine_code) * 32 * tile.warps / tile.pixels


STEM = Layer([Part(3, None, needs_gradient=False)], [Part(32)], 6, 2)
POINTWISE = Layer([Part(32)], [Part(32)])


# For each output pixel, the stem reads four input pixels. A backward pass reads the output and its gradient.
@pytest.mark.parametrize(
    ("layer", "method", "elements"),
    [
        pytest.param(STEM, "convolve", 12 + 32, id="stem, inference"),
        pytest.param(STEM, "convolve_with_stats", 12 + 32, id="stem, training"),
        pytest.param(STEM, "convolve_backward", 12 + 2 * 32, id="stem, backward"),
        pytest.param(POINTWISE, "convolve_with_stats", 32 + 32, id="1x1, training"),
        pytest.param(POINTWISE, "convolve_backward", 2 * 32 + 2 * 32, id="1x1, backward"),
    ],
)
def test_layers_of_32_channels_keep_the_instruction_budget(layer, method, elements):
    assert 5 < process.run(90, instructions_per_pixel, method, layer) / elements <= BUDGET
