"""vLLM's command line, with torch's stores on the address that they are given.

Torch would listen on every interface. A spawned child imports this module again, as its main one.
"""

import importlib
import socket

from vllm.distributed import utils
from vllm.entrypoints.cli.main import main


class BoundStore(utils.TCPStore):
    def __init__(self, host_name, port, **options):
        if options.get("is_master") and "master_listen_fd" not in options:
            listener = socket.create_server((host_name, port))
            port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
        super().__init__(host_name, port, **options)


utils.TCPStore = importlib.import_module("torch.distributed.rendezvous").TCPStore = BoundStore

if __name__ == "__main__":
    main()
