# MOVED-TO envs.consultation.replies
# ruff: noqa
import importlib, sys
from envs.consultation.replies import *

sys.modules[__name__] = importlib.import_module("envs.consultation.replies")
