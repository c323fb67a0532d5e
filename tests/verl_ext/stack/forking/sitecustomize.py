"""Fork a run's Ray workers from a process that has imported the large libraries. It acts if it is on PYTHONPATH.

Importing torch and transformers in every worker is half of the work of a test's run. Here the driver imports them
and forks a server before it does anything else. Each worker that Ray starts then has the server fork a process to
take its place, and waits for that to end. Ray, veRL and MedRL are still imported afresh by every worker.
"""

import os
import sys
from pathlib import Path

SOCKET_VARIABLE = "MEDRL_TEST_FORK_SERVER"
LIBRARIES = (
    *("torch", "torch.distributed.fsdp", "tensordict", "torchdata.stateful_dataloader", "peft", "datasets"),
    *("transformers.modeling_layers", "transformers.modeling_utils", "aiohttp", "fastapi", "hydra.utils"),
)


def start_server():
    import gc
    import importlib
    import signal
    import socket

    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    assert not {"ray", "verl", "verl_ext"} & sys.modules.keys()

    os.environ[SOCKET_VARIABLE] = f"{os.environ['MEDRL_SCRATCH']}/fork-server"
    with socket.create_server(os.environ[SOCKET_VARIABLE], family=socket.AF_UNIX) as server:
        if os.fork():
            return
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # This leaves no zombies.
        while True:  # The command ends the server with the rest of the run.
            connection, _ = server.accept()
            if not os.fork():
                break
            connection.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        run_worker(connection)
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)  # It must not go on to be a second driver.


def run_worker(connection):
    import json
    import runpy
    import socket

    import numpy as np
    import torch

    for number, stream in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    sys.argv, variables, folder, group = json.loads(connection.makefile().readline())
    os.setpgid(0, group)
    os.chdir(folder)
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    # Ray can give a process its title only if the first variable stays where it is in memory.
    os.environ.update({name: value for name, value in variables.items() if os.environ.get(name) != value})
    # Ranks that forget to agree on a seed must still differ.
    torch.default_generator.seed()
    np.random.seed()
    runpy.run_path(sys.argv[0], run_name="__main__")


def hand_over(arguments):
    """Stand in for Ray's setup_worker.py, which imports Ray only to set some variables and start the worker."""
    import argparse
    import json
    import socket

    parser = argparse.ArgumentParser()
    parser.add_argument("--serialized-runtime-env-context", dest="context", default="{}")
    parser.add_argument("--language")
    options, command = parser.parse_known_args(arguments)
    variables = os.environ | json.loads(options.context).get("env_vars", {})
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[SOCKET_VARIABLE])
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps([command, variables, str(Path.cwd()), os.getpgrp()]).encode() + b"\n")
        connection.recv(1)
    os._exit(0)


match sys.orig_argv[1:]:
    case ["-m", module, "train", *_] if module.startswith("verl_ext."):
        start_server()
    case [script, *arguments] if script.endswith("setup_worker.py") and SOCKET_VARIABLE in os.environ:
        hand_over(arguments)
