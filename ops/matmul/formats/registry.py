"""Every weight format. The conformance checks and the kernels' tests cover those listed here."""

from vllm_plugin.ops.matmul.formats import fp8, grouped_int8, int4, int8, mxfp4, mxfp8, nvfp4

FORMATS = tuple(each.FORMAT for each in (fp8, mxfp8, int8, grouped_int8, int4, nvfp4, mxfp4))
