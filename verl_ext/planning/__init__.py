"""From overrides to a checked plan. `compose.py` makes the config, and `make_plan` in `build.py` lists the steps."""
