# MOVED-TO envs.rubric.env
# ruff: noqa
import importlib, sys
from envs.rubric.env import *

sys.modules[__name__] = importlib.import_module("envs.rubric.env")
