"""Two hosts on one machine: each has its own network, name, shared memory and working folder.

They are namespaces, joined by one link and with no route to anything else. All their processes share one process
namespace, so the kernel ends every one of them when the tests close it, or die.
"""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.launch.jobs import run

ADDRESSES = {"node1": "192.0.2.1", "node2": "192.0.2.2"}
LINK = "link0"

_ENTER = """#!/bin/sh
here=$(dirname "$0") host=$1
shift
# These keep the other tests on loopback.
unset MASTER_ADDR HYDRA_IFACE GLOO_SOCKET_IFNAME UCX_TLS
exec nsenter --target "$(cat "$here/$host.pid")" --net --uts --ipc --mount --wd "$@"
"""
# Like ssh, it passes on no variables.
_SSH = """#!/bin/bash
while [[ $1 == -* ]]; do shift; done
exec env -i PATH=/usr/sbin:/usr/bin HOME="$HOME" "$(dirname "$0")/enter" "$1" sh -c "${*:2}"
"""
_BOOT = f"""
set -e
mount --bind hosts /etc/hosts
mount --bind /dev/null /etc/resolv.conf
host() {{
    mkfifo $1.up
    unshare --net --uts --ipc --mount sh -ec "
        hostname $1; mount -t sysfs sys /sys; mount -t tmpfs shm /dev/shm; mount --bind $1 work
        cd work; echo >../$1.up; exec sleep infinity" &
    echo $! >$1.pid
    read <$1.up
}}
connect() {{ ./enter $1 sh -ec "ip address add $2/24 dev {LINK}; ip link set lo up; ip link set {LINK} up"; }}
host node1
host node2
ip link add {LINK} netns $(<node1.pid) type veth peer name {LINK} netns $(<node2.pid)
connect node1 {ADDRESSES["node1"]}
connect node2 {ADDRESSES["node2"]}
echo up
read
"""


def lacking(what):
    """Skips the test, except in CI, where a skip would go unnoticed."""
    if os.environ.get("CI"):
        pytest.fail(f"CI must run this test, which needs {what}", pytrace=False)
    pytest.skip(f"needs {what}")


def require(program, package):
    if shutil.which(program) is None:
        lacking(f"{program}, from Debian's {package}")


class Hosts:
    def __init__(self, root, pid):
        self.root, self.ssh = root, root / "ssh"
        self._namespaces = f"/proc/{pid}/ns"

    def folder(self, host):
        """Each host sees only its own, and all see theirs at the same path."""
        return self.root / host

    def on(self, host, *command):
        """The command line that runs `command` in a host's folder."""
        namespaces = f"--pid={self._namespaces}/pid_for_children", f"--mount={self._namespaces}/mnt"
        return ["nsenter", *namespaces, self.root / "enter", host, *map(str, command)]

    def set_link(self, state):
        run(self.on("node2", "ip", "link", "set", LINK, state))

    def write(self, name, text):
        for host in ADDRESSES:
            (self.folder(host) / name).write_text(text)

    def reset(self):
        self.set_link("up")
        for host in ADDRESSES:
            for path in self.folder(host).iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def booted(root):
    require("ip", "iproute2")
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        lacking("root, to make network namespaces")
    for name in (*ADDRESSES, "work"):
        (root / name).mkdir()
    (root / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {host}\n" for host, ip in ADDRESSES.items()))
    for name, text in {"enter": _ENTER, "ssh": _SSH}.items():
        (root / name).write_text(text)
        (root / name).chmod(0o755)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*unshare, "bash", "-c", _BOOT], cwd=root, text=True, **pipes) as init:
        assert init.stdout.readline() == "up\n"
        yield Hosts(root, init.pid)
