"""The bindings read a record by the names of its fields."""

from types import SimpleNamespace

import pytest
import torch

FIELDS = {
    "negative_slope": 0.5,
    "activation": 3,
    "epsilon": 1.0,
    "variance": torch.tensor([3.0]),
    "mean": torch.tensor([1.0]),
    "bias": torch.tensor([-8.0]),
    "weight": torch.tensor([3.0]),
}


def normalized(kernels, record):
    out = torch.empty(1, 1, 1, 1)
    kernels.batch_norm_forward(torch.full_like(out, 5), None, out, False, record, None)
    return out.item()


def test_order_and_further_fields_do_not_matter(kernels):
    assert normalized(kernels, SimpleNamespace(comment="unused", **FIELDS)) == ((5 - 1) / 2 * 3 - 8) * 0.5


def test_a_missing_field_is_an_error_that_lists_the_fields(kernels):
    record = SimpleNamespace(**FIELDS)
    del record.mean
    with pytest.raises(TypeError, match=r"Normalization\(weight, bias, mean, variance"):
        normalized(kernels, record)
