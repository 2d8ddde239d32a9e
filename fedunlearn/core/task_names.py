"""The one table of tasks. Each is imported when it is needed, as reading a run folder does not import torch."""

import pkgutil
from typing import Any, Literal

TaskName = Literal["classification"]
DEFAULT_TASK: TaskName = "classification"
TASKS: dict[TaskName, str] = {
    "classification": "classification:Classification",
}


def task_class(name: TaskName) -> Any:
    return pkgutil.resolve_name(f"fedunlearn.tasks.{TASKS[name]}")
