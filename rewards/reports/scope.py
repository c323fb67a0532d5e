# MOVED-TO rewards.reports.rules
# ruff: noqa
import importlib, sys
from rewards.reports.rules import *

sys.modules[__name__] = importlib.import_module("rewards.reports.rules")
