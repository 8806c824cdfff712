"""NMS one pair of boxes at a time, in NumPy's float32, sharing nothing with the package."""

import numpy as np
import torch


def _iou(a, b):
    zero = np.float32(0)
    width, height = (
        np.maximum(np.minimum(a[i + 2], b[i + 2]) - np.maximum(a[i], b[i]), zero) for i in (0, 1)
    )
    return width * height / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - width * height)


def _candidates(rows, threshold, classes, multi_label, count):
    for row in rows:
        scaled = row[5:] * row[4]
        corners = [*(row[:2] - row[2:4] / 2), *(row[:2] + row[2:4] / 2)]
        for label in range(count) if multi_label else [scaled[:count].argmax()]:
            if row[4] > threshold and scaled[label] > threshold and (classes is None or label in classes):
                yield [*corners, scaled[label], label, *scaled[count:]]


@np.errstate(all="ignore")
def brute_force_nms(
    prediction,
    conf_thres=0.25,
    iou_thres=0.45,
    classes=None,
    agnostic=False,
    multi_label=False,
    labels=(),
    max_det=300,
    nm=0,
):
    results, count = [], prediction.shape[2] - 5 - nm
    for image, rows in enumerate(prediction.float().cpu().numpy()):
        known = labels[image].tolist() if labels else []
        rows = [*rows, *(np.float32([*box, 1, *np.eye(count + nm)[int(label)]]) for label, *box in known)]
        candidates, kept = _candidates(rows, np.float32(conf_thres), classes, multi_label, count), []
        for box in sorted(candidates, key=lambda box: -box[4])[:30000]:
            rivals = (other for other in kept if agnostic or other[5] == box[5])
            if not any(_iou(other, box) > np.float32(iou_thres) for other in rivals):
                kept.append(box)
        results.append(torch.from_numpy(np.float32(kept[:max_det]).reshape(-1, 6 + nm)))
    return results
