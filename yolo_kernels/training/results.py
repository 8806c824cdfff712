"""A run's folder, and the table and the plot of its results."""

import csv
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..files import writing

History = list[dict[str, float]]

LOSSES = ("train/box_loss", "train/obj_loss", "train/cls_loss")
MAP50, MAP50_95 = "metrics/mAP_0.5", "metrics/mAP_0.5:0.95"
TITLES = dict(
    zip(
        (*LOSSES, MAP50, MAP50_95),
        ("Box loss", "Objectness loss", "Class loss", "mAP50", "mAP50-95"),
        strict=True,
    )
)


def new_folder(project: str, name: str) -> Path:
    """Create project/name or, if that is taken, name2, name3 and so on."""
    Path(project, name).parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = Path(project, f"{name}{number if number > 1 else ''}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def latest_checkpoint(project: str) -> Path:
    checkpoints = list(Path(project).glob("**/weights/last.pt"))
    if not checkpoints:
        raise ValueError(f"there is no run to resume under {project}; give --resume the path of a last.pt")
    return max(checkpoints, key=lambda path: path.stat().st_mtime)


def best_epoch(history: History) -> dict[str, float]:
    """The scored epoch with the highest 0.1 mAP50 + 0.9 mAP50-95, and the latest among equals."""
    return max(reversed(history), key=lambda row: 0.1 * row.get(MAP50, -1) + 0.9 * row.get(MAP50_95, -1))


def describe(row: Mapping[str, float]) -> str:
    return "  ".join(f"{title} {row[key]:.4f}" for key, title in TITLES.items() if key in row)


def write_results(history: History, path: Path) -> None:
    with writing(path, "w") as file:
        writer = csv.DictWriter(file, ["epoch", *TITLES, "x/lr"])
        writer.writeheader()
        writer.writerows(history)


def plot_curves(groups: Mapping[str, Sequence[History]], path: Path) -> None:
    """Draw each loss and score by epoch. The runs of a group share a colour."""
    figure = Figure(figsize=(14, 3), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, len(TITLES)), TITLES.items(), strict=True):
        for index, (label, histories) in enumerate(groups.items()):
            for history in histories:
                rows = [row for row in history if key in row]
                axes.plot(
                    [row["epoch"] for row in rows],
                    [row[key] for row in rows],
                    f"C{index}{'--' if index else '-'}{'o' if len(rows) == 1 else ''}",
                    linewidth=1.2,
                    label=label if history is histories[0] else None,
                )
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    if len(groups) > 1:
        axes.legend()
    with writing(path) as file:
        figure.savefig(file, format="png", dpi=100)
