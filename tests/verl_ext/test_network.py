"""Where requests and keys go. Every server is a mock on loopback, and no name is looked up beyond this machine."""

import ipaddress
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.mock_api import MockApi, Raw
from tests.verl_ext.stack.runs import isolation
from verl_ext.compat import proxies

KEY = "sk-not-a-real-key-123"
COMMAND = ("eval", "experiment=qa", "data.val_max_samples=1", "policy.model=m", "policy.retries=0", "run_dir=run")


@pytest.fixture
def proxy(monkeypatch, tmp_path):
    """A mock proxy, which no variable names yet. Two names lead to this machine, and no other is known."""
    real = socket.getaddrinfo

    def resolve(host, port, family=0, type=0, proto=0, flags=0):
        known = host in ("localhost", "alias.invalid", "ward-7")
        return real("127.0.0.1" if known else host, port, family, type, proto, flags | socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket, "gethostname", lambda: "ward-7")
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with MockApi() as server:
        server.url, server.path = server.url.removesuffix("/v1"), "http://judge.invalid/v1/chat/completions"
        yield server


@pytest.mark.parametrize(
    ("variable", "host"),
    [
        *(("HTTP_PROXY", "127.0.0.1"), ("http_proxy", "LocalHost"), ("ALL_PROXY", "0.0.0.0")),
        *(("all_proxy", "ward-7"), ("HTTP_PROXY", "alias.invalid")),
    ],
)
def test_a_request_for_this_machine_goes_past_the_proxy(medrl, api, proxy, monkeypatch, variable, host):
    monkeypatch.setenv(variable, proxy.url)
    status, printed = medrl(*COMMAND, f"policy.url=http://{host}:{api.server_port}/v1")
    assert (status, len(api.bodies) > 0, proxy.bodies) == (0, True, []), printed


def test_this_machine_is_known_in_every_spelling(proxy):
    own = ["127.9.9.9", "127.1", "2130706433", "::1", "::", "::ffff:127.0.0.1", "localhost.", "a.localhost", "WARD-7"]
    others = ["judge.invalid", "localhost.invalid", "127.0.0.1.invalid", "203.0.113.77"]
    assert list(filter(proxies.is_this_machine, own + others)) == own


def test_a_remote_api_goes_through_the_proxy_and_a_rewards_own_local_request_does_not(
    medrl, api, proxy, monkeypatch, tmp_path
):
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("NO_PROXY", "intranet.invalid")
    (tmp_path / "mine.py").write_text(
        "import os, requests\ndef reward(case, chat):\n    assert 'intranet.invalid' in os.environ['no_proxy']\n"
        f"    return requests.post('{api.url}/chat/completions', json={{'note': 1}}).ok\n"
    )
    reward = "+env.custom_rewards.mine.function=mine.py:reward"
    status, printed = medrl(*COMMAND, "policy.url=http://judge.invalid/v1", reward)
    assert (status, {body.get("model") for body in proxy.bodies}, api.bodies[0]) == (0, {"m"}, {"note": 1}), printed


@pytest.mark.parametrize("remote", [False, True])
def test_what_the_environment_holds_for_openai_goes_to_no_other_server(medrl, api, proxy, monkeypatch, remote):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}\nX-Team: {KEY}")
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    server, url = (proxy, "http://judge.invalid/v1") if remote else (api, api.url)
    server.in_turn(Raw(401))
    status, printed = medrl(*COMMAND, f"policy.url={url}")
    assert (status, "Name the key's variable in api_key_env" in " ".join(printed.split())) == (1, True), printed
    assert server.headers["Host"] == url.split("/")[2] and KEY not in str(server.headers)


def test_a_job_for_this_machines_ray_is_submitted_past_the_proxy(proxy, tmp_path):
    stand_ins = {"medrl": "", "python": f'exec {sys.executable} "$@"', "ray": 'echo "$1 $no_proxy"'}
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    script = Path(__file__).parents[2] / "scripts_exp/ray_submit.sh"
    variables = os.environ | {"HTTP_PROXY": proxy.url, "MEDRL": str(tmp_path / "medrl")}
    printed = subprocess.run(
        ["bash", script, "train"], env=variables, capture_output=True, text=True, check=True
    ).stdout
    assert printed.startswith("job ") and "127.0.0.1" in printed.split(",")


TWO_RANKS = """
import sys, threading, psutil, torch.distributed as dist
import verl_ext.compat.vllm_store

meet = lambda rank: next(dist.rendezvous(f"tcp://127.0.0.1:{sys.argv[1]}", rank, 2))[0]
threading.Thread(target=lambda: meet(1).set("word", "met")).start()
store = meet(0)
print(store.get("word").decode(), *(c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"))
"""


@pytest.mark.slow
def test_the_ranks_of_a_vllm_engine_meet_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*isolation(), sys.executable, "-c", TWO_RANKS, str(port)]
    word, address = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert (word, ipaddress.ip_address(address).is_loopback) == ("met", True)
