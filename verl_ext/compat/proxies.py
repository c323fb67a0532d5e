"""Exemption of this machine from a proxy. HTTP libraries send even requests for 127.0.0.1 through it."""

import ipaddress
import os
import socket
from functools import cache
from urllib.request import getproxies

import psutil

_SHORTEST_NAME = 4
"""`no_proxy` matches the ends of names, so a machine that is called `ai` would exempt that whole domain."""


def is_set() -> bool:
    return bool(getproxies().keys() - {"no"})


@cache  # A resolver that knows no outside names may take seconds to say so.
def is_this_machine(host: str) -> bool:
    """Return whether a name or an address, however it is spelt, leads to this machine. It may ask the resolver."""
    name = host.lower().rstrip(".")
    if name in _own_names() or name.endswith(".localhost"):
        return True
    try:
        found = [ipaddress.ip_address(str(each[4][0]).partition("%")[0]) for each in socket.getaddrinfo(name, None)]
    except (OSError, UnicodeError):  # Behind a proxy, often only the proxy knows other machines' names.
        return False
    addresses, own = (getattr(each, "ipv4_mapped", None) or each for each in found), _own_addresses()
    return any(each.is_loopback or each.is_unspecified or str(each) in own for each in addresses)


def exempt_this_machine() -> None:
    """Add this machine to `no_proxy`, for every library and user's function in this process and those it starts."""
    if not is_set():
        return
    names = [name for name in _own_names() if len(name) >= _SHORTEST_NAME]
    own = [*names, "127.0.0.1", "127.0.0.0/8", "0.0.0.0", "::1", *_own_addresses()]
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if given.strip() != "*":
        hosts = ",".join(dict.fromkeys(filter(None, [*given.split(","), *own])))
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts)


def _own_names() -> list[str]:
    name = socket.gethostname().lower()
    return ["localhost", name, name.partition(".")[0]]


def _own_addresses() -> list[str]:
    found = (each for interface in psutil.net_if_addrs().values() for each in interface)
    return [each.address.partition("%")[0] for each in found if each.family in (socket.AF_INET, socket.AF_INET6)]
