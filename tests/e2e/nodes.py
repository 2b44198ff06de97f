"""`vllm serve` as two nodes of one rank each, which share the loopback and one device.

NCCL refuses two ranks on one card of one host, so each node names another host to it.
"""

import contextlib
import json
import os
import re
import resource
import signal
import time

import psutil
import requests

from tests.e2e.server import free_port, launch
from tests.support import ON_GPU

START_SECONDS = 240 if ON_GPU else 900
_VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_IB_DISABLE": 1,
    "NCCL_NET_PLUGIN": "none",
    "NCCL_RAS_ENABLE": 0,  # It would listen on a fixed port.
    "NCCL_DEBUG": "WARN",
    "PYTHONFAULTHANDLER": 1,
}


class Nodes:
    def __init__(self, head, other):
        self.head, self.other = self.both = head, other

    def processes(self):
        sessions = {node.process.pid for node in self.both}
        for process in psutil.process_iter():
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(process.pid) in sessions:
                    yield process

    def listening_addresses(self):
        sockets = (each for process in self.processes() for each in process.net_connections("tcp"))
        listening = (each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN)
        return {address.removeprefix("::ffff:") for address in listening}

    def wait_until_ready(self):
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            statuses = [node.process.poll() for node in self.both]
            assert statuses == [None, None], "a node ended while it started"
            with contextlib.suppress(requests.RequestException):
                if requests.get(f"{self.head.url}/health", timeout=5).ok:
                    return
            time.sleep(0.3)
        raise TimeoutError(f"the nodes did not start in {START_SECONDS} s")

    def reports(self):
        """Each rank's `Probe.report`, and its process id."""
        self.head.call("log_report")
        return [json.loads(re.findall(r"REPORT (\{.*\})", node.log)[-1]) for node in self.both]

    def log_stacks(self):
        """End every process with the stacks of its threads in the log, which show a hang."""
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.rlimit(resource.RLIMIT_CORE, (0, 0))
                process.send_signal(signal.SIGABRT)
                time.sleep(0.1)  # or their lines would mix

    def kill(self):
        for node in self.both:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(node.process.pid, signal.SIGKILL)


@contextlib.contextmanager
def two_nodes(model, *arguments, **variables):
    arguments += "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()
    arguments += "--data-parallel-rpc-port", free_port()

    def node(rank, *own):
        settings = _VARIABLES | {"NCCL_HOSTID": f"node-{rank}"} | variables
        return launch(model, *arguments, "--node-rank", rank, *own, main="loopback", **settings)

    with node(1, "--headless") as other, node(0, "--api-server-count", 1) as head:
        nodes = Nodes(head, other)
        head.client.timeout = 60 if ON_GPU else 600
        try:
            nodes.wait_until_ready()
            head.call("watch")
            yield nodes
        except BaseException:
            nodes.log_stacks()
            raise
        finally:
            nodes.kill()
