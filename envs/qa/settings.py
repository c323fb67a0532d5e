# MOVED-TO envs.qa.env
# ruff: noqa
import importlib, sys
from envs.qa.env import *

sys.modules[__name__] = importlib.import_module("envs.qa.env")
