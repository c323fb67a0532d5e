# MOVED-TO envs.symptoms.env
# ruff: noqa
import importlib, sys
from envs.symptoms.env import *

sys.modules[__name__] = importlib.import_module("envs.symptoms.env")
