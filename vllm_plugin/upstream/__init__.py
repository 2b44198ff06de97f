"""The host contract: what a plugin's source needs of vLLM, checked by reading both.

Nothing here imports vLLM, torch or the plugin under inspection.
"""

from vllm_plugin.upstream.findings import Finding, InputError

__all__ = ["Finding", "InputError", "check_installed"]


def check_installed() -> list[Finding]:
    """This plugin against the installed vLLM, breaks first. Needs no network."""
    # Imported on use, since griffe would slow down every start on a supported release.
    from vllm_plugin.upstream import check, plugins, scopes, snapshot, sources

    host = sources.installed()
    _, baseline = snapshot.baseline_for(host.version)
    findings = check.survey(plugins.own(), host).findings(baseline)
    scopes.forget()
    return findings
