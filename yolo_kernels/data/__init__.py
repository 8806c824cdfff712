"""Pictures, labels and data sets. Only `pictures` works without the `programs` extra and OpenCV."""
