"""Runs the kernels in a data loader's forked workers. OpenMP's threads do not survive a fork."""

import torch
from torch.utils.data import DataLoader

import yolo_kernels as yk
from tests.support.tensors import TINY_MODEL, random_targets


def main():
    torch.set_num_threads(2)
    model = yk.patch(yk.models.build(TINY_MODEL)).eval()
    criterion, frozen, targets = yk.ComputeLoss(model), yk.freeze(model), random_targets(3000, 2, 2)

    @torch.no_grad()
    def results(images):
        decoded, logits = model(images)
        return decoded, criterion(logits, targets)[0], frozen.detect(images, 0.001)[0][:, 4]

    batches = list(torch.rand(4, 2, 3, 192, 192))
    expected = [results(images) for images in batches]
    loader = DataLoader(
        batches, None, num_workers=2, collate_fn=results, timeout=300, multiprocessing_context="fork"
    )
    found = list(loader)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    print(len(found), "agree")


if __name__ == "__main__":
    main()
