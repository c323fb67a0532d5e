# MOVED-TO verl_ext.rollout.transcript
# ruff: noqa
import importlib, sys
from verl_ext.rollout.transcript import *

sys.modules[__name__] = importlib.import_module("verl_ext.rollout.transcript")
