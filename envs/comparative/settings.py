# MOVED-TO envs.comparative.env
# ruff: noqa
import importlib, sys
from envs.comparative.env import *

sys.modules[__name__] = importlib.import_module("envs.comparative.env")
