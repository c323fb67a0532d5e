# MOVED-TO verl_ext.trainer.episode_workers
# ruff: noqa
import importlib, sys
from verl_ext.trainer.episode_workers import *

sys.modules[__name__] = importlib.import_module("verl_ext.trainer.episode_workers")
