"""YOLOv5 and YOLOv3, upstream's and ours."""
