# MOVED-TO envs.grounding.replies
# ruff: noqa
import importlib, sys
from envs.grounding.replies import *

sys.modules[__name__] = importlib.import_module("envs.grounding.replies")
