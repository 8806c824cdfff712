"""The `ultralytics` package: YOLOv5u, v8, v10, 11 and 26. See docs/ultralytics.md."""
