# MOVED-TO verl_ext.trainer.advantages
# ruff: noqa
import importlib, sys
from verl_ext.trainer.advantages import *

sys.modules[__name__] = importlib.import_module("verl_ext.trainer.advantages")
