# MOVED-TO rewards.words
# ruff: noqa
import importlib, sys
from rewards.words import *

sys.modules[__name__] = importlib.import_module("rewards.words")
