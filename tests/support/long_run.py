"""Trains and detects on shapes that never repeat, and prints the heap's size halfway and at the end."""

import ctypes
import itertools
import os
import random
import sys

os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = os.environ["LRU_CACHE_CAPACITY"] = "8"  # PyTorch's own caches

import torch

import yolo_kernels as yk
from tests.support.tensors import TINY_MODEL, random_targets

STEPS = 2000


class _Heap(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def bytes_in_use():
    """What malloc has handed out, from arenas and mappings, and the least that Python's objects take."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Heap
    counts = mallinfo().counts
    return counts[4] + counts[7] + 16 * sys.getallocatedblocks()


def main():
    torch.set_num_threads(1)
    model = yk.patch(yk.models.build(TINY_MODEL), recompute=True)
    criterion, frozen = yk.ComputeLoss(model), yk.freeze(model)
    shapes = random.Random(0).sample(list(itertools.product([1, 2], range(8, 41), range(8, 41))), STEPS)
    for step, (batch, height, width) in enumerate(shapes, 1):
        images = torch.rand(batch, 3, height, width)
        criterion.from_images(model, images, random_targets(step % 50, batch, 2))[0].backward()
        frozen.detect(images, conf_thres=step / 10**6)
        if step % (STEPS // 2) == 0:
            del images
            print(bytes_in_use())


if __name__ == "__main__":
    main()
