"""Whether other machines can reach an address, and the rule that a server there needs a key."""

import ipaddress

from qwen25_omni_neuron.errors import InputError


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Parses an IP address, or returns None for a host name. An IPv4-mapped address comes back as IPv4."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach `host`."""
    address = ip_address(host)
    return address.is_loopback if address else host == "localhost"


def require_loopback(host: str, how_to_set_a_key: str) -> None:
    """Refuses an address that other machines can reach. It is for a server that has no key."""
    if not is_loopback(host):
        raise InputError(
            f"With no key, anyone who can reach {host or 'this machine'} could use the server. "
            f"{how_to_set_a_key}. If something else checks the callers, give --allow-anonymous.",
            code="invalid_option",
            option="host",
        )
