"""Runs a command in a network namespace that seems to have a way out, and prints where it talks.

The way out leads to loopback, where every packet is read. Usage: COMMAND [ARGUMENT ...].
"""

import contextlib
import json
import socket
import subprocess
import sys
import threading
import time

import psutil

OUTSIDE = "192.0.2.1"  # Reserved for documentation. Here, the machine's "public" address.
IPV4, IPV6, ALL = 0x0800, 0x86DD, 0x0003


def main(command):
    for step in (
        "link set lo up",
        f"addr add {OUTSIDE}/32 dev lo",
        f"route add default dev lo src {OUTSIDE}",
    ):
        subprocess.run(["ip", *step.split()], check=True)
    wire = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(ALL))
    wire.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**24)
    destinations, listeners = set(), set()

    def read():
        while True:
            packet, (_, protocol, *_) = wire.recvfrom(40)
            if protocol == IPV4:
                destinations.add(socket.inet_ntop(socket.AF_INET, packet[16:20]))
            elif protocol == IPV6:
                destinations.add(socket.inet_ntop(socket.AF_INET6, packet[24:40]))

    threading.Thread(target=read, daemon=True).start()
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=sys.stderr) as process:
        while process.poll() is None:
            listeners |= {c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN"}
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(b".")  # So that a command can wait to have been seen.
            time.sleep(0.3)
    print(json.dumps([process.returncode, sorted(destinations), sorted(listeners)]))


if __name__ == "__main__":
    main(sys.argv[1:])
