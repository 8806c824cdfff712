"""A small data set of coloured rectangles, and ways to run the programs on it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy
import torch
from PIL import Image

PROGRAMS = Path(__file__).parents[2] / "python"

# Class, left, top, right and bottom. Class 0 is red and class 1 is green.
BOXES = numpy.array([[0, 0.125, 0.25, 0.375, 0.75], [1, 0.5, 0.125, 0.875, 0.5]])
LINES = "0 0.25 0.5 0.25 0.5\n1 0.6875 0.3125 0.375 0.375\n"
NAMES = ["chat", "chèvre"]
XML = """<annotation>
  <size><width>64</width><height>48</height></size>
  <object><name>chat</name>
    <bndbox><xmin>8</xmin><ymin>12</ymin><xmax>24</xmax><ymax>36</ymax></bndbox></object>
  <object><name>chèvre</name><difficult>0</difficult>
    <bndbox><xmin>32</xmin><ymin>6</ymin><xmax>56</xmax><ymax>24</ymax></bndbox></object>
</annotation>
"""


def picture(width=64, height=48, seed=0):
    pixels = numpy.random.default_rng(seed).integers(0, 60, (height, width, 3), numpy.uint8)
    for category, left, top, right, bottom in (BOXES * (1, width, height, width, height)).astype(int):
        pixels[top:bottom, left:right, category] = 255
    return Image.fromarray(pixels)


def write_data_set(folder, pictures=8):
    """Pictures that differ only in their noise. Returns the YAML file."""
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    for index in range(pictures):
        picture(seed=index).save(folder / f"images/{index}.png")
        (folder / f"labels/{index}.txt").write_text(LINES)
    (folder / "data.yaml").write_text("train: images\nval: images\nnames: ['[red]', ':smile:']\n")
    return folder / "data.yaml"


def words(*arguments):
    return [str(argument) for argument in arguments]


def start(*arguments, **environment):
    """Run Python in a new process, with as many threads as this one so that sums have the same bits."""
    environment |= {
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
        "PYTHONPATH": os.pathsep.join(words(PROGRAMS, PROGRAMS.parent)),
    }
    return subprocess.Popen(
        words(sys.executable, *arguments),
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes):
    """Each process's status and output."""
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.returncode, output) for process, output in zip(processes, outputs, strict=True)]


def last_checkpoint(run):
    return torch.load(run / "weights/last.pt", weights_only=True)
