"""Which target a machine gets. The drivers are stand-ins; the selection is the real one."""

import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.utils.import_utils import import_pynvml

from tests.support import DEVICE
from vllm_plugin.ops import runtime
from vllm_plugin.ops.reference import TORCH_OPS
from vllm_plugin.targets import UnsupportedError
from vllm_plugin.targets.accelerator import Cpu
from vllm_plugin.targets.accelerator_check import check_accelerator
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
        ("def target_kernels(): return {}", "target_kernels lacks @hookimpl"),
        ("@hookimpl\ndef target_detect(): return Hardware('cpu', ())", "not a Device a card"),
        (
            "@hookimpl\ndef target_detect(): return Hardware('cpu', (Device('Z', 1),), {'X': 1})",
            "X the value 1, not a string",
        ),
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


def finding(device_type, *hooks):
    found = f"Hardware({device_type!r}, (Device('Z1', 1),))"
    imports = (
        "from vllm_plugin.ops.limits import *\nfrom vllm_plugin.targets.accelerator import *\n"
        "from vllm_plugin.ops.tiles import TilePolicy\n"
        f"class Own(Accelerator): device_type = {device_type!r}\n"
    )
    return imports + "".join(
        f"@hookimpl\ndef target_{name}(): return {value}\n"
        for name, value in (("detect", found), *hooks)
    )


OWN = "accelerator", "Own()"
NO_CORES = f"DeviceLimits('z1', 1, 0, device_type={DEVICE!r})"
ANY_LIMITS = "limits", f"DeviceLimits('z1', 1, 1, device_type={DEVICE!r})"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (finding("meta"), "type 'meta', but lacks the hook target_accelerator"),
        (finding("meta", ("base", "'interpreter'")), "returns one whose device_type is 'cpu'"),
        (finding("meta", ("accelerator", "Accelerator()")), "one whose device_type is None"),
        (finding("meta", ("accelerator", "Own")), "returns <class.*not an Accelerator"),
        (finding("meta", ("accelerator", "1 / 0")), "failed: ZeroDivisionError"),
        (finding("zpu", OWN), "'zpu', but target_accelerator does not register that with torch"),
        (finding("meta", OWN), "lacks the hook target_limits"),
        (finding("meta", OWN, ("limits", "{'arch': 'z1'}")), "returns {'arch.*not DeviceLimits"),
        (
            finding("meta", OWN, ("limits", "DeviceLimits('z1', 1, 1)")),
            "'meta', but target_limits returns the device_type 'cuda'",
        ),
        (finding(DEVICE, ("limits", NO_CORES)), "gives multiprocessors as 0"),
        (finding(DEVICE, ANY_LIMITS, ("tiles", "TilePolicy")), "not an instance of TilePolicy"),
        (finding(DEVICE, ANY_LIMITS, ("kernels", "{'gelu': None}")), "gives gelu as None"),
        (finding(DEVICE, ANY_LIMITS, ("torch_ops", "True")), "failed: TypeError"),
    ],
)
def test_a_mistake_in_a_target_is_named(vendor, source, message):
    vendor("zeta", source)
    target = select_target("zeta")
    with pytest.raises(UnsupportedError, match=f"The target 'zeta' .*{message}"):
        target.configure_kernels(torch.device(target.accelerator.device_type))


@pytest.mark.parametrize("device_type", ["cuda", "cpu"])
def test_a_target_of_a_built_in_type_needs_no_accelerator(vendor, device_type):
    vendor("zeta", finding(device_type))
    assert select_target("zeta").accelerator.device_type == device_type


NO_PEAK = {"allocated_bytes.all.current": 1 << 20, "reserved_bytes.all.current": 1 << 20}


class EagerGraph:
    capture_begin = capture_end = replay = lambda self, pool=None: None


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"dist_backend": "zccl"}, "dist_backend: .*'zccl' is not registered"),
        ({"current_device_index": lambda self: 3}, "current_device_index: the result is wrong"),
        ({"get_memory_info": lambda self, device: (2, 1)}, "get_memory_info: the result is wrong"),
        ({"memory_stats": lambda self, device: NO_PEAK}, "memory_stats.*KeyError.*peak"),
        ({"Stream": object}, "Stream.*TypeError"),
        ({"Event": object}, "Event: TypeError"),
        ({"Graph": EagerGraph, "is_current_stream_capturing": lambda self: False}, "Graph"),
    ],
)
def test_a_member_of_an_accelerator_that_does_not_work_is_named(members, message):
    check_accelerator("zeta", Cpu(), torch.device("cpu"))
    with pytest.raises(UnsupportedError, match=f"target 'zeta' fails its trial of .*{message}"):
        check_accelerator("zeta", type("Own", (Cpu,), members)(), torch.device("cpu"))


@pytest.mark.parametrize(
    ("hook", "variable", "expected"),
    [
        ("None", "", set()),
        ("None", " Sample,,linear ", {"sample", "linear"}),
        ("['gelu', 'sample']", "linear,-gelu", {"sample", "linear"}),
        ("'sample'", "", {"sample"}),
        ("['all']", "-all,linear", {"linear"}),
        ("['all', '-gelu']", "-linear", {*runtime.replaceable_ops()} - {"gelu", "linear"}),
    ],
)
def test_ops_run_on_torch_only_when_named(vendor, monkeypatch, hook, variable, expected):
    replaced = "kernels", "{'sample': print}"
    vendor("zeta", finding(DEVICE, ANY_LIMITS, ("torch_ops", hook), replaced))
    monkeypatch.setenv("VLLM_TRITON_TORCH_OPS", variable)
    target = select_target("zeta")
    kernels = target.configure_kernels(torch.device(DEVICE)).kernels
    assert kernels == {"sample": print} | {name: TORCH_OPS[name] for name in expected}
    assert {*"".join(target.warnings).rpartition(": ")[2].split(", ")} - {""} == expected


@pytest.mark.parametrize(
    ("hook", "variable", "source"),
    [("None", "rms", "VLLM_TRITON_TORCH_OPS"), ("['-rms']", "", "target_torch_ops of .*'zeta'")],
)
def test_an_unknown_op_is_not_switched(vendor, monkeypatch, hook, variable, source):
    vendor("zeta", finding(DEVICE, ANY_LIMITS, ("torch_ops", hook)))
    monkeypatch.setenv("VLLM_TRITON_TORCH_OPS", variable)
    with pytest.raises(UnsupportedError, match=f"{source} names 'rms', which is no op.*rms_norm"):
        select_target("zeta").configure_kernels(torch.device(DEVICE))


def test_a_path_that_leads_to_no_kernel_of_vllms_is_named(vendor):
    vendor("zeta", finding(DEVICE, ("kernels", "{'vllm.utils.no_kernel': print}")))
    with pytest.raises(UnsupportedError, match=r"names vllm\.utils\.no_kernel, which is not there"):
        select_target("zeta").kernels_of_vllm()
