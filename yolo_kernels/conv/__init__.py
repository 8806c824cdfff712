"""The convolution back ends."""
