"""The `medrl` command: `app.py` declares the subcommands, and imports the module of each only when it runs."""

import importlib.util
import sys
from pathlib import Path


def _refuse_name_clashes() -> None:
    ours = Path(__file__).resolve().parents[2]
    for name in ("envs", "rewards", "data_builders"):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve().parent != ours / name:
            print(f"Error: {spec.origin} hides MedRL's own `{name}`. Take its folder off PYTHONPATH.", file=sys.stderr)
            sys.exit(2)


_refuse_name_clashes()  # Before the subcommands import the tasks' declarations.
