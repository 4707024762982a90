"""Several hosts on one machine: network namespaces, joined by a bridge in one more."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest


def address(host):
    return f"10.213.0.{host + 1}"


class Hosts:
    def __init__(self, names):
        self.names = names
        self.processes = []

    def run(self, host, *command):
        subprocess.run(["ip", "netns", "exec", self.names[host], *command], check=True)

    def start(self, host, *arguments, **variables):
        """Start Python there. Nothing tells it which interface to use."""
        env = {name: value for name, value in os.environ.items() if not name.endswith("IFNAME")}
        process = subprocess.Popen(
            ["ip", "netns", "exec", self.names[host], sys.executable, *map(str, arguments)],
            env=env | {"CUDA_VISIBLE_DEVICES": ""} | variables,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.processes.append(process)
        return process

    def launch(self, *arguments):
        """Start `lockstep run` on all, with one rank each."""
        command = [
            "-m",
            "lockstep",
            "run",
            "--nnodes",
            len(self.names),
            "--master-addr",
            address(0),
        ]
        hosts = range(len(self.names))
        return [self.start(host, *command, "--node-rank", host, *arguments) for host in hosts]


@contextlib.contextmanager
def network_of(count):
    switch, *names = (f"lockstep-{os.getpid()}-{index}" for index in range(count + 1))
    hosts = Hosts(names)

    def ip(name, command):
        subprocess.run(["ip", "-n", name, *command.split()], check=True)

    with contextlib.ExitStack() as stack:
        for name in (switch, *names):
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("making network namespaces needs iproute2 and root")
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        ip(switch, "link add name hub up type bridge")
        for host, name in enumerate(names):
            ip(
                switch,
                f"link add name port{host} up master hub type veth peer name link netns {name}",
            )
            ip(name, f"address add {address(host)}/24 dev link")
            ip(name, "link set dev lo up")
            ip(name, "link set dev link up")
        try:
            yield hosts
        finally:
            for process in hosts.processes:
                process.kill()
                process.communicate()
