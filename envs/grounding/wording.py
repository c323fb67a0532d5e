# MOVED-TO envs.grounding.env
# ruff: noqa
import importlib, sys
from envs.grounding.env import *

sys.modules[__name__] = importlib.import_module("envs.grounding.env")
