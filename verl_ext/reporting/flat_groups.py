# MOVED-TO verl_ext.reporting.faults
# ruff: noqa
import importlib, sys
from verl_ext.reporting.faults import *

sys.modules[__name__] = importlib.import_module("verl_ext.reporting.faults")
