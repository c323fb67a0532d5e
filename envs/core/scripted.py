# MOVED-TO envs.core.chat
# ruff: noqa
import importlib, sys
from envs.core.chat import *

sys.modules[__name__] = importlib.import_module("envs.core.chat")
