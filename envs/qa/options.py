# MOVED-TO envs.qa.case
# ruff: noqa
import importlib, sys
from envs.qa.case import *

sys.modules[__name__] = importlib.import_module("envs.qa.case")
