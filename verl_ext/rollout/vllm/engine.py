# MOVED-TO verl_ext.rollout.vllm.backend
# ruff: noqa
import importlib, sys
from verl_ext.rollout.vllm.backend import *

sys.modules[__name__] = importlib.import_module("verl_ext.rollout.vllm.backend")
