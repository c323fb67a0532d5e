# MOVED-TO verl_ext.reporting.variants
# ruff: noqa
import importlib, sys
from verl_ext.reporting.variants import *

sys.modules[__name__] = importlib.import_module("verl_ext.reporting.variants")
