# MOVED-TO envs.core.tags
# ruff: noqa
import importlib, sys
from envs.core.tags import *

sys.modules[__name__] = importlib.import_module("envs.core.tags")
