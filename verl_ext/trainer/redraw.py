# MOVED-TO verl_ext.trainer.agent_loop
# ruff: noqa
import importlib, sys
from verl_ext.trainer.agent_loop import *

sys.modules[__name__] = importlib.import_module("verl_ext.trainer.agent_loop")
