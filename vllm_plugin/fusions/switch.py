"""The key of --additional-config that turns fused layers off."""

from vllm.config import VllmConfig

SWITCH = "fuse_layers"
UNFUSED = f"""--additional-config '{{"{SWITCH}": false}}'"""


def is_switched_off(config: VllmConfig) -> bool:
    options = config.additional_config
    return isinstance(options, dict) and not options.get(SWITCH, True)
