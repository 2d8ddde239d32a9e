"""The one table of tasks. Each is imported when it is needed, as reading a run folder does not import torch."""

import pkgutil
from typing import Any, Literal

TaskName = Literal["classification", "multi-label", "regression", "segmentation", "language-model"]
DEFAULT_TASK: TaskName = "classification"
LANGUAGE_MODEL: TaskName = "language-model"
TASKS: dict[TaskName, str] = {
    "classification": "classification:Classification",
    "multi-label": "multi_label:MultiLabel",
    "regression": "regression:Regression",
    "segmentation": "segmentation:Segmentation",
    "language-model": "language_model:LanguageModelling",
}
DEFAULT_MODELS = {"segmentation": "unet"}
"""For the tasks that the usual default cannot serve."""


def task_class(name: TaskName) -> Any:
    return pkgutil.resolve_name(f"fedunlearn.tasks.{TASKS[name]}")
