"""The OpenCV that is installed. We depend on none, since its four distributions overwrite each other."""

try:
    import cv2
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "training and scoring need OpenCV, of any distribution: pip install opencv-python-headless",
        name="cv2",
    ) from error

__all__ = ["cv2"]
