"""What `yolo-kernels train`, `val` and `export` are made of. Most of it needs the `programs` extra."""
