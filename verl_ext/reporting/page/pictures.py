# MOVED-TO verl_ext.reporting.page.episodes
# ruff: noqa
import importlib, sys
from verl_ext.reporting.page.episodes import *

sys.modules[__name__] = importlib.import_module("verl_ext.reporting.page.episodes")
