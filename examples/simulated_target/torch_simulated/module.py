"""`torch.simulated`: the little that torch itself asks of a device's module."""

import os

import torch

from torch_simulated import DEVICES, VISIBLE_DEVICES

current_device = torch.accelerator.current_device_index


def device_count() -> int:
    visible = os.environ.get(VISIBLE_DEVICES)
    return len(visible.split(",")) if visible else DEVICES


def is_available() -> bool:
    return True


def manual_seed_all(seed: int) -> None:
    """Its random numbers are the CPU's."""
    torch.default_generator.manual_seed(seed)


def _is_in_bad_fork() -> bool:
    return False
