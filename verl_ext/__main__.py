import sys
from pathlib import Path

# `python -m` puts the working folder first on the path, where a user's rewards.py or envs/ would hide ours.
if Path(sys.path[0]) == Path.cwd() != Path(__file__).resolve().parents[1]:
    del sys.path[0]

from verl_ext.cli.app import main

if __name__ == "__main__":  # A process that vLLM spawns imports this module too.
    main()
