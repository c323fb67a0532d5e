# MOVED-TO envs.qa.replies
# ruff: noqa
import importlib, sys
from envs.qa.replies import *

sys.modules[__name__] = importlib.import_module("envs.qa.replies")
