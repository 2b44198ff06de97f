"""The vLLM contract: what a plugin's source needs of vLLM, checked by reading both.

Nothing here imports vLLM, torch or the plugin under inspection.
"""

from vllm_plugin.upstream.findings import Finding, InputError

__all__ = ["Finding", "InputError", "check_installed"]


def check_installed() -> list[Finding]:
    """Check this plugin against the installed vLLM, breaks first. Needs no network."""
    # Imported on use, since griffe would slow down every start on a supported release.
    from vllm_plugin.upstream import check, plugins, scopes, snapshot, sources

    vllm = sources.installed()
    _, baseline = snapshot.baseline_for(vllm.version)
    findings = check.survey(plugins.own(), vllm).findings(baseline)
    scopes.forget()
    return findings
