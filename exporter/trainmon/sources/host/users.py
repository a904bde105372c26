"""Users' names, and whose a socket is. The client imports this, so it uses only the standard library."""

import contextlib
import ipaddress
import os
import pwd
import stat
import sys
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

ESTABLISHED, LISTENING = "01", "0A"
FIRST_ORDINARY = 1000
SERVICES = range(61184, 65536)  # systemd gives these to its services, and the last but one is `nobody`.

Host = ipaddress.IPv4Address | ipaddress.IPv6Address


class Socket(NamedTuple):
    own: tuple[Host, int]
    peer: tuple[Host, int]
    state: str
    uid: int
    is_held: bool  # A process has it open.


@cache
def user_name(uid: int) -> str:
    """A user whom the system cannot name, as in a container, is known by number."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def is_ordinary(uid: int) -> bool:
    return uid >= FIRST_ORDINARY and uid not in SERVICES


def owner_of(file: os.stat_result) -> str:
    """A container's root writes logs for whoever has started it, so a service's public file is nobody's."""
    return "" if file.st_mode & stat.S_IROTH and not is_ordinary(file.st_uid) else user_name(file.st_uid)


def is_trusted(user: str) -> bool:
    """Root and the exporter's own user can read the exporter's files anyway."""
    return user in (user_name(0), user_name(os.geteuid()))


def are_different(user: str, other: str) -> bool:
    """In a container, one person may be known once by name and once by number."""
    return bool(user and other) and user != other and user.isdecimal() == other.isdecimal()


def peer_uid(peer: tuple[str, int], own: tuple[str, int]) -> int | None:
    """Return the user at the other end of a connection, or None if the kernel cannot see that end.

    Raises ConnectionError for one that has been closed, or anyone could hide by closing at once.
    """
    theirs, ours = ((_plain(ipaddress.ip_address(host)), port) for host, port, *_ in (peer, own))
    is_open = not os.path.exists("/proc/net/tcp")
    for each in _sockets(peer[1]):
        if (each.own, each.peer) == (theirs, ours):
            if not each.is_held:
                raise ConnectionError
            return each.uid
        is_open |= (each.own, each.peer, each.state) == (ours, theirs, ESTABLISHED)
    if not is_open:
        raise ConnectionError
    return None


def other_user_at(port: int) -> str | None:
    """Return the name of another person whose program listens on that loopback port."""
    own = os.geteuid()
    for each in (each for each in _sockets(port) if each.state == LISTENING):
        is_loopback = str(each.own[0]) == "127.0.0.1" or each.own[0].is_unspecified
        if (
            is_loopback
            and is_ordinary(each.uid)
            and each.uid != own
            and (own or _is_another_person(each.uid))
        ):
            return user_name(each.uid)
    return None


def _is_another_person(uid: int) -> bool:
    """Whether the user is someone other than the person who runs us as root.

    Under `sudo`, or in a container that hides the host's processes, both are most likely the same person.
    """
    if os.environ.get("SUDO_UID") == str(uid):
        return False
    with os.scandir("/proc") as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if entry.name.isdecimal() and entry.stat().st_uid == uid:
                    return True
    return False


def _sockets(port: int) -> Iterator[Socket]:
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as lines:
            for fields in (line.split() for line in lines if f":{port:04X} " in line):
                yield Socket(
                    _address(fields[1]), _address(fields[2]), fields[3], int(fields[7]), fields[9] != "0"
                )


def _address(text: str) -> tuple[Host, int]:
    """The kernel prints each four bytes as a number, in the host's byte order."""
    host, port = text.split(":")
    packed = b"".join(int(host[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(host), 8))
    return _plain(ipaddress.ip_address(packed)), int(port, 16)


def _plain(address: Host) -> Host:
    return getattr(address, "ipv4_mapped", None) or address
