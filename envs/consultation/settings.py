# MOVED-TO envs.consultation.env
# ruff: noqa
import importlib, sys
from envs.consultation.env import *

sys.modules[__name__] = importlib.import_module("envs.consultation.env")
