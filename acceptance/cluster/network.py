"""Hosts that share this machine's disk, and have their own names and a network of their own."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

ADDRESSES = {"head": "10.77.0.1", "a": "10.77.0.2", "b": "10.77.0.3"}


def wait_until(condition, seconds=180):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "It did not happen in time."
        time.sleep(0.2)


class Host:
    def __init__(self, name, folder):
        self.name = name
        self._folder = folder
        self._outputs = []
        # As Debian writes it: a host's own name stands for an address on loopback.
        names = {**ADDRESSES, name: "127.0.1.1", "localhost": "127.0.0.1"}
        hosts = folder / f"{name}.etc-hosts"
        hosts.write_text("".join(f"{address} {host}\n" for host, address in names.items()))
        self._holder = subprocess.Popen(["unshare", "--net", "--uts", "--mount", "sleep", "inf"])
        self.pid = self._holder.pid
        wait_until(lambda: psutil.Process(self.pid).name() == "sleep")
        self._network = _network_of(self.pid)
        assert self._network != _network_of(os.getpid())
        self.run("hostname", name)
        self.run("mount", "--bind", hosts, "/etc/hosts")
        self.run("ip", "link", "set", "lo", "up")

    def _within(self, words):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]
        return [*enter, f"--wdns={Path.cwd()}", *map(str, words)]

    def run(self, *words):
        done = subprocess.run(self._within(words), capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, f"{words}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def start(self, *words):
        self._outputs.append(self._folder / f"{self.name}-{len(self._outputs)}.output")
        with self._outputs[-1].open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            return subprocess.Popen(self._within(words), **streams)

    def oarlock(self, *words):
        return self.start(sys.executable, "-m", "oarlock", *words)

    @property
    def output(self):
        return "".join(file.read_text(errors="replace") for file in self._outputs)

    def processes(self):
        """Only this test has started any in this namespace."""
        found = (p for p in psutil.process_iter() if _network_of(p.pid) == self._network)
        return [process for process in found if process.pid != self.pid]

    def kill(self):
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.1)

    def close(self):
        self.kill()
        self._holder.kill()
        self._holder.wait()


def _network_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/ns/net").readlink()


class Network:
    """`head` has the switch, and stands for the machine that the user sits at."""

    def __init__(self, folder, cleanup):
        self.hosts = {}
        for name in ADDRESSES:
            self.hosts[name] = Host(name, folder)
            cleanup.callback(self.hosts[name].close)
        self.head, self.a, self.b = self.hosts.values()
        self.head.run("ip", "link", "add", "eth0", "type", "bridge")
        for host in (self.a, self.b):
            peer = "peer", "name", "eth0", "netns", host.pid
            self.head.run("ip", "link", "add", f"to-{host.name}", "type", "veth", *peer)
            self.connect(host)
            self.head.run("ip", "link", "set", f"to-{host.name}", "up")
        for name, host in self.hosts.items():
            host.run("ip", "address", "add", f"{ADDRESSES[name]}/24", "dev", "eth0")
            host.run("ip", "link", "set", "eth0", "up")

    def connect(self, host):
        self.head.run("ip", "link", "set", f"to-{host.name}", "master", "eth0")

    def cut_off(self, host):
        """Its packets vanish, and nobody is told."""
        self.head.run("ip", "link", "set", f"to-{host.name}", "nomaster")
