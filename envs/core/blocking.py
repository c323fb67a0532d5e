# MOVED-TO envs.core.user_code
# ruff: noqa
import importlib, sys
from envs.core.user_code import *

sys.modules[__name__] = importlib.import_module("envs.core.user_code")
