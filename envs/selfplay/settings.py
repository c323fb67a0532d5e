# MOVED-TO envs.selfplay.env
# ruff: noqa
import importlib, sys
from envs.selfplay.env import *

sys.modules[__name__] = importlib.import_module("envs.selfplay.env")
