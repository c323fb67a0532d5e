# MOVED-TO envs.consultation.scoring
# ruff: noqa
import importlib, sys
from envs.consultation.scoring import *

sys.modules[__name__] = importlib.import_module("envs.consultation.scoring")
