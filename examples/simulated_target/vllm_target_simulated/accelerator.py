"""The simulated device's memory, streams and events are torch's, so only its names are given."""

import os

import torch_simulated
from torch_simulated.graphs import Graph
from vllm_plugin.targets.accelerator import Accelerator

# It stands for several kinds of chip: it has neither of these unless the variable lists them.
_FEATURES = os.environ.get("SIMULATED_FEATURES", "").split(",")


class Simulated(Accelerator):
    device_type = torch_simulated.TYPE
    dist_backend = torch_simulated.BACKEND
    visibility_variable = torch_simulated.VISIBLE_DEVICES

    has_pinned_views = "pinned_views" in _FEATURES
    Graph = Graph if "graphs" in _FEATURES else None

    def is_current_stream_capturing(self) -> bool:
        return Graph.capturing is not None
