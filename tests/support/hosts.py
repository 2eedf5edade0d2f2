"""Several hosts on one Linux machine: network namespaces that reach only each other."""

import os
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple


def ip(*words):
    return subprocess.run(["ip", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


class Host(NamedTuple):
    name: str
    address: str

    def start(self, command, environment, log):
        with open(log, "w") as file:
            inside = ["ip", "netns", "exec", self.name, *map(str, command)]
            return subprocess.Popen(inside, env=environment, stdout=file, stderr=file)

    def processes(self):
        return set(map(int, ip("netns", "pids", self.name).split()))

    def kill(self, sparing=()):
        """End its processes without warning, and give their command lines."""
        killed = []
        for pid in self.processes() - set(sparing):
            with suppress(ProcessLookupError, FileNotFoundError):
                killed.append(Path(f"/proc/{pid}/cmdline").read_text())
                os.kill(pid, signal.SIGKILL)
        return killed

    def bytes_sent(self):
        counter = "/sys/class/net/eth0/statistics/tx_bytes"
        return int(ip("netns", "exec", self.name, "cat", counter))

    def remove(self):
        while self.kill():
            time.sleep(0.1)
        ip("netns", "delete", self.name)


@contextmanager
def hosts(count):
    """The first has the switch. At the end, also by Ctrl-C or `kill`, nothing is left of them."""
    made = [Host(f"netkiln-{os.getpid()}-{i}", f"10.0.0.{i + 1}") for i in range(count)]
    with ExitStack() as stack:
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, before)
        for number, host in enumerate(made):
            ip("netns", "add", host.name)
            stack.callback(host.remove)
            own, hub, port = ("-n", host.name), ("-n", made[0].name), f"port{number}"
            if number:
                peer = "peer", "eth0", "netns", host.name
                ip(*hub, "link", "add", port, "master", "eth0", "up", "type", "veth", *peer)
            else:
                ip(*own, "link", "add", "eth0", "type", "bridge")
            ip(*own, "address", "add", f"{host.address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip(*own, "link", "set", link, "up")
        yield made
