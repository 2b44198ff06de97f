"""Which target a machine gets. The drivers are stand-ins; the selection is the real one."""

import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.utils.import_utils import import_pynvml

from tests.support import DEVICE
from vllm_plugin.ops import runtime
from vllm_plugin.targets import UnsupportedError
from vllm_plugin.targets.selection import select_target

nvml = import_pynvml()
H100, T4 = ("NVIDIA H100", (9, 0)), ("Tesla T4", (7, 5))


@pytest.fixture
def machine(monkeypatch):
    for name in "TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES", "CC":
        monkeypatch.delenv(name, raising=False)

    def install(*gpus, fault=None):
        def init():
            if fault:
                raise nvml.NVMLError(fault)

        for name, function in {
            "nvmlInit": init,
            "nvmlShutdown": lambda: None,
            "nvmlDeviceGetCount": lambda: len(gpus),
            "nvmlDeviceGetHandleByIndex": lambda index: index,
            "nvmlDeviceGetName": lambda index: gpus[index][0],
            "nvmlDeviceGetUUID": lambda index: f"GPU-{index}abc",
            "nvmlDeviceGetCudaComputeCapability": lambda index: gpus[index][1],
            "nvmlDeviceGetMemoryInfo": lambda index: SimpleNamespace(total=80 << 30),
        }.items():
            monkeypatch.setattr(nvml, name, function)

    install(fault=nvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    return install


@pytest.fixture
def vendor(machine, install_package, monkeypatch):
    def install(name, source):
        header = "from vllm_plugin.targets import *\n"
        monkeypatch.syspath_prepend(install_package("vllm_plugin.targets", name, header + source))
        monkeypatch.delitem(sys.modules, f"vendor_{name}", raising=False)

    yield install
    runtime.configure(None)


def test_a_supported_gpu_is_chosen(machine):
    machine(H100)
    target = select_target("auto")
    assert (target.name, target.hardware.devices[0].capability) == ("cuda", (9, 0))


def test_without_a_driver_the_interpreter_is_chosen_with_a_warning(machine):
    target = select_target("auto")
    assert target.name == "interpreter"
    assert "No GPU driver" in target.hardware.warning
    assert select_target("interpreter").hardware.warning is None


def test_another_platform_keeps_its_machine(machine, install_package, monkeypatch):
    rival = install_package("vllm.platform_plugins", "npu", "def find(): return 'a.B'", ":find")
    monkeypatch.syspath_prepend(rival)
    assert select_target("auto") is None


@pytest.mark.parametrize(
    ("gpus", "fault", "message"),
    [
        ([T4], None, "Tesla T4 is sm_75.*sm_80 or later.*VLLM_TRITON_TARGET=off"),
        ([], None, "lists no GPU.*VLLM_TRITON_TARGET=interpreter"),
        ([H100], nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "driver.*does not work.*nvidia-smi"),
    ],
)
def test_an_old_gpu_or_a_broken_driver_is_an_error(machine, gpus, fault, message):
    machine(*gpus, fault=fault)
    with pytest.raises(UnsupportedError, match=message):
        select_target("auto")


@pytest.mark.parametrize("visible", ["1", "1,0", "GPU-1a"])
def test_an_old_gpu_that_is_not_used_does_no_harm(machine, monkeypatch, visible):
    machine(T4, H100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert select_target("auto").name == "cuda"


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PATH", "", "needs a C compiler.*apt-get install gcc"),
        ("CC", "no-such-cc", "no-such-cc was not found"),
        ("TRITON_INTERPRET", "1", "TRITON_INTERPRET is set"),
    ],
)
def test_a_gpu_that_triton_cannot_compile_for(machine, monkeypatch, variable, value, message):
    machine(H100)
    monkeypatch.setenv(variable, value)
    with pytest.raises(UnsupportedError, match=message):
        select_target("auto")


def test_missing_python_headers(machine, monkeypatch, tmp_path):
    machine(H100)
    monkeypatch.setattr("sysconfig.get_path", lambda *args: str(tmp_path))
    with pytest.raises(UnsupportedError, match=r"Python\.h is missing.*python3-dev"):
        select_target("auto")


def test_a_named_target_without_its_device(machine):
    with pytest.raises(UnsupportedError, match="'cuda' found none of its devices"):
        select_target("cuda")


def test_rocm_is_opt_in_and_says_that_it_never_ran(machine, monkeypatch):
    with pytest.raises(UnsupportedError, match="needs a ROCm build of torch"):
        select_target("rocm")
    amdsmi = SimpleNamespace(
        amdsmi_init=lambda: None,
        amdsmi_shut_down=lambda: None,
        amdsmi_get_processor_handles=lambda: [0],
        amdsmi_get_gpu_asic_info=lambda handle: {"market_name": "MI300X"},
        amdsmi_get_gpu_memory_total=lambda handle, kind: 192 << 30,
        AmdSmiMemoryType=SimpleNamespace(VRAM=0),
    )
    monkeypatch.setitem(sys.modules, "amdsmi", amdsmi)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    hardware = select_target("rocm").hardware
    assert hardware.devices[0].name == "MI300X"
    assert "never run" in hardware.warning
    assert select_target("auto") is None  # vLLM's own ROCm platform has the machine


def test_a_vendors_target_is_asked_before_the_built_in_ones(vendor, machine):
    machine(H100)
    vendor("zeta", "@hookimpl\ndef target_detect(): return Hardware('cuda', (Device('Z1', 1),))")
    assert select_target("auto").hardware.devices[0].name == "Z1"


LIMITS = f"""
@hookimpl
def target_base(): return "interpreter"
@hookimpl
def target_limits(device):
    from vllm_plugin.ops.limits import DeviceLimits
    return DeviceLimits("z1", 40_000, 7, device_type="{DEVICE}")
@hookimpl
def target_tiles(limits):
    from vllm_plugin.ops.tiles import TilePolicy
    return TilePolicy() if limits.arch == "z1" else None
"""


def test_a_targets_limits_reach_the_plan(vendor):
    from vllm_plugin import ops

    vendor("zeta", LIMITS)
    assert select_target("auto").name == "interpreter"
    select_target("zeta").configure_kernels(torch.device(DEVICE))
    shape = ops.AttentionShape(1, 1, 128, 128, torch.bfloat16)
    prefill = ops.AttentionWorkspace(shape, DEVICE, max_tokens=1, max_requests=1).prefill
    assert prefill.tiles_per_wave == 7 * prefill.tile.programs
    assert 2 * 128 * (prefill.tile.rows + 2 * prefill.tile.keys) <= 40_000


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_sdk", "no_such_sdk"),
        ("@hookimpl\ndef target_detect(): raise OSError('no firmware')", "no firmware"),
        ("@hookimpl\ndef target_detect(): return 'yes'", "not a Hardware"),
        ("@hookimpl\ndef target_detcet(): pass", "target_detcet"),
    ],
)
@pytest.mark.parametrize("request_", ["auto", "zeta"])
def test_a_target_that_fails_is_named(vendor, source, message, request_):
    vendor("zeta", source)
    with pytest.raises(UnsupportedError, match=f"The target 'zeta' failed.*{message}"):
        select_target(request_)
    assert select_target("interpreter").name == "interpreter"


def test_a_replacement_for_no_op_is_named(vendor):
    vendor("zeta", LIMITS + "@hookimpl\ndef target_kernels(): return {'rms': print}")
    with pytest.raises(UnsupportedError, match=r"'zeta' failed.*'rms'.*rms_norm"):
        select_target("zeta").configure_kernels(torch.device(DEVICE))
