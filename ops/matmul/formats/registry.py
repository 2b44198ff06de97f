"""Every weight format. The conformance checks and the kernels' tests cover those listed here."""

from vllm_plugin.ops.matmul.formats import fp8, int4, mxfp4

FORMATS = (fp8.FORMAT, int4.FORMAT, mxfp4.FORMAT)
