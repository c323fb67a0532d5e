"""From overrides to a checked plan, by one path for training, SFT and evaluation. `build.py` lists the steps."""
