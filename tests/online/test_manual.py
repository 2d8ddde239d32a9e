import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_manuals_example_runs_without_flower_or_ray():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "steps.md").read_text("utf-8"), re.DOTALL)
    code = f"import sys; sys.modules.update(flwr=None, ray=None)\n{example}"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert re.fullmatch(r"replay exact \(\d+(, \d+)+\)\n", done.stdout), done.stderr
