"""How the tasks' metrics are named and written for people."""

from collections.abc import Mapping

SHARES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "pixel_accuracy": "pixel accuracy",
}
"""Those that are written as percentages."""
TITLES = SHARES | {
    "auc": "AUC",
    "f1": "F1",
    "micro_f1": "micro F1",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "dice": "Dice",
    "iou": "IoU",
}


def title(name: str) -> str:
    return TITLES.get(name, name.replace("_", " "))


def written(name: str, value: float) -> str:
    """Write a metric's value.

    >>> written("accuracy", 0.9541), written("auc", 0.5), written("rmse", 53012.3), written("rmse", 0.000123)
    ('95.4%', '0.500', '53012', '0.000123')
    """
    if name in SHARES:
        return f"{value:.1%}"
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def in_a_line(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{title(name)} {written(name, value)}" for name, value in metrics.items())
