"""Two hosts on one machine: network namespaces joined by a veth pair."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

ADDRESSES = ("10.213.0.1", "10.213.0.2")


class Hosts:
    def __init__(self, names):
        self.names = names
        self.processes = []

    def run(self, host, *command):
        subprocess.run(["ip", "netns", "exec", self.names[host], *command], check=True)

    def launch(self, *arguments):
        """Start `lockstep run` on both, with one rank each."""
        for host, name in enumerate(self.names):
            command = ["ip", "netns", "exec", name, sys.executable, "-m", "lockstep", "run"]
            command += ["-n", "1", "--nnodes", "2", "--node-rank", str(host)]
            command += ["--master-addr", ADDRESSES[0], "--master-port", "29500", *arguments]
            env = os.environ | {"GLOO_SOCKET_IFNAME": "link", "CUDA_VISIBLE_DEVICES": ""}
            self.processes.append(
                subprocess.Popen(
                    command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
                )
            )
        return self.processes[-2:]


@contextlib.contextmanager
def two_hosts():
    hosts = Hosts([f"lockstep-{os.getpid()}-{side}" for side in "ab"])
    with contextlib.ExitStack() as stack:
        for name in hosts.names:
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("making network namespaces needs iproute2 and root")
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        peer = ["peer", "name", "link", "netns", hosts.names[1]]
        hosts.run(0, "ip", "link", "add", "name", "link", "type", "veth", *peer)
        for host, address in enumerate(ADDRESSES):
            hosts.run(host, "ip", "address", "add", f"{address}/30", "dev", "link")
            for device in ("lo", "link"):
                hosts.run(host, "ip", "link", "set", "dev", device, "up")
        try:
            yield hosts
        finally:
            for process in hosts.processes:
                process.kill()
                process.communicate()
