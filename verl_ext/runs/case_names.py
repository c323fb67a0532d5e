# MOVED-TO verl_ext.runs.episode_store
# ruff: noqa
import importlib, sys
from verl_ext.runs.episode_store import *
sys.modules[__name__] = importlib.import_module("verl_ext.runs.episode_store")
