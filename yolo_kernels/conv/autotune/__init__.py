"""Chooses between cuDNN and the Triton kernels for each convolution on a GPU."""
