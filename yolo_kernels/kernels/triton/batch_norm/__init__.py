"""BatchNorm with its activation and residual, as kernels of their own."""
