# MOVED-TO envs.core.env
# ruff: noqa
import importlib, sys
from envs.core.env import *

sys.modules[__name__] = importlib.import_module("envs.core.env")
