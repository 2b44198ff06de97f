"""The entry points that vLLM calls, in each of its processes.

vLLM logs an exception from `platform` and carries on without the plugin, so this module imports
nothing that could fail, and `platform` turns every failure into a platform that refuses to start.
"""

from vllm_plugin.variables import requested_target

failure: Exception | None = None


def platform() -> str | None:
    """Return the platform class's path for this machine, or None to leave vLLM as it is."""
    global failure
    if requested_target() == "off":
        return None
    try:
        from vllm_plugin.compat.untested import check_release
        from vllm_plugin.targets.selection import active_target

        check_release()
        target = active_target()
    except Exception as error:
        failure = error
        return "vllm_plugin.refused_platform.RefusedPlatform"
    return None if target is None else "vllm_plugin.platform.TritonPlatform"


def register() -> None:
    """Register the attention backend and the layers, if the platform is ours."""
    from vllm.platforms import current_platform

    if type(current_platform).__module__ == "vllm_plugin.platform":
        current_platform.register_with_vllm()
