"""Machines for a test: network namespaces on one bridge with no way out, or else loopback."""

import ctypes
import secrets
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

IP = shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin")
CLONE_NEWNET = 0x40000000


class Loopback:
    server_address, apart = "127.0.0.1", False

    def command(self, machine):
        return []

    def call(self, machine, function):
        return function()


class Namespaces:
    server_address, apart = "10.77.0.1", True

    def __init__(self):
        self._prefix, self.names = f"fedunlearn-{secrets.token_hex(4)}", {}

    def command(self, machine):
        """What to put before a command, for it to run on that machine."""
        return [IP, "netns", "exec", self._namespace(machine)]

    def call(self, machine, function):
        namespace = Path("/run/netns", self._namespace(machine))

        def inside():
            with namespace.open() as file:
                assert ctypes.CDLL(None).setns(file.fileno(), CLONE_NEWNET) == 0
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()

    def strays(self, machine):
        """How often it has tried an address beyond the bridge, or a name server on its own loopback."""
        lines = self.call(machine, Path("/proc/thread-self/net/snmp").read_text).splitlines()
        pairs = zip(lines[::2], lines[1::2], strict=True)
        counts = {h.split()[0] + n: v for h, row in pairs for n, v in zip(h.split(), row.split(), strict=True)}
        return int(counts["Ip:OutNoRoutes"]) + int(counts["Udp:NoPorts"])

    def _namespace(self, machine):
        if machine not in self.names:
            number = len(self.names) + 1
            _ip(f"netns add {self._prefix}-{number}")
            name = self.names[machine] = f"{self._prefix}-{number}"
            if machine == "server":
                _ip(f"-n {name} link add wire type bridge")
            else:
                _ip(f"-n {name} link add wire type veth peer name port{number} netns {self.names['server']}")
                _ip(f"-n {self.names['server']} link set port{number} master wire up")
            _ip(f"-n {name} address add 10.77.0.{number}/24 dev wire")
            _ip(f"-n {name} link set wire up")
            _ip(f"-n {name} link set lo up")
        return self.names[machine]


@contextmanager
def machines():
    network = Namespaces()
    try:
        try:
            assert IP
            network.call("server", lambda: None)
            network.call("operator", lambda: None)
            chosen = network
        except AssertionError, subprocess.CalledProcessError:
            chosen = Loopback()
        yield chosen
    finally:
        for name in network.names.values():
            _ip(f"netns delete {name}")


def _ip(arguments):
    subprocess.run([IP, *arguments.split()], check=True, capture_output=True)
