# MOVED-TO envs.report.env
# ruff: noqa
import importlib, sys
from envs.report.env import *

sys.modules[__name__] = importlib.import_module("envs.report.env")
