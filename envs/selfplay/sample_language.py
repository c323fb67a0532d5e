# MOVED-TO envs.selfplay.known_edits
# ruff: noqa
import importlib, sys
from envs.selfplay.known_edits import *

sys.modules[__name__] = importlib.import_module("envs.selfplay.known_edits")
