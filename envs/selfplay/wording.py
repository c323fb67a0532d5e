# MOVED-TO envs.selfplay.replies
# ruff: noqa
import importlib, sys
from envs.selfplay.replies import *

sys.modules[__name__] = importlib.import_module("envs.selfplay.replies")
