# MOVED-TO envs.core.episode
# ruff: noqa
import importlib, sys
from envs.core.episode import *

sys.modules[__name__] = importlib.import_module("envs.core.episode")
