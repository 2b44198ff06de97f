"""Changes that broke vendors' plugins, replayed on the real wheels with plugins of their time."""

import pytest

from tests.upstream.trees import outline, write_tree

pytestmark = pytest.mark.slow

ATTENTION = """
    from vllm.attention.backends.abstract import AttentionImpl

    class VendorAttention(AttentionImpl):
        def __init__(
            self, num_heads, head_size, scale, num_kv_heads, alibi_slopes, sliding_window,
            kv_cache_dtype, blocksparse_params=None, logits_soft_cap=None, attn_type="decoder",
            kv_sharing_target_layer_name=None, use_irope=False,
        ):
            self.scale = scale

        def forward(
            self, layer, query, key, value, kv_cache, attn_metadata, output=None, output_scale=None
        ):
            return query * self.scale
"""

LENGTHS = """
    from vllm.v1.attention.{module} import CommonAttentionMetadata

    def host_lengths(common: CommonAttentionMetadata):
        lengths = common.seq_lens_cpu[: common.num_reqs]
        return lengths, common.num_computed_tokens_cpu
"""

# The plugin replaces the runner's one buffer that needs the op. Then the block tables got some too.
RUNNER = """
    from unittest import mock

    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    class VendorRunner(GPUModelRunner):
        def __init__(self, vllm_config, device):
            with mock.patch("vllm.v1.worker.gpu.states.UvaBuffer", mock.MagicMock()):
                super().__init__(vllm_config, device)
"""

TABLES = """
    from vllm.v1.worker.gpu.block_table import BlockTables

    class VendorTables(BlockTables):
        def append_block_ids(self, req_index, new_block_ids, overwrite):
            self.rows[req_index] = new_block_ids

        rows = {}
"""

VIEW = """
    from vllm.v1.worker.gpu import buffer_utils

    buffer_utils.get_accelerator_view_from_cpu_tensor = lambda tensor: tensor
"""


@pytest.fixture
def replay(tmp_path, findings):
    def replay(plugin, before, after):
        options = "--plugin", write_tree(tmp_path, {"vendor.py": plugin}), "--baseline", before
        assert findings(before, *options) == []
        return findings(after, *options)

    return replay


def test_the_removal_of_blocksparse_params_is_a_break(replay):
    [finding] = replay(ATTENTION, "0.9.2", "0.10.0")
    assert outline([finding]) == [("break", "signature", 4)]
    assert "expects `blocksparse_params`" in finding["message"]


def test_the_deprecation_of_the_host_lengths_is_a_warning(replay):
    found = replay(LENGTHS.format(module="backends.utils"), "0.12.0", "0.13.0")
    assert outline(found) == [("warning", "deprecated", 4), ("warning", "deprecated", 5)]
    assert "seq_lens" in found[0]["replacement"]


def test_the_removal_of_the_host_lengths_is_a_break(replay):
    found = replay(LENGTHS.format(module="backend"), "0.29.0", "0.30.0")
    assert outline(found) == [("break", "removed", 4), ("break", "removed", 5)]
    assert "`seq_lens`" in found[0]["replacement"]


def test_the_runners_new_compiled_call_is_a_break(replay):
    found = replay(RUNNER, "0.13.0", "0.14.0")
    [finding] = [f for f in found if f["symbol"] == "torch.ops._C.get_cuda_view_from_cpu_tensor"]
    assert (finding["severity"], finding["kind"]) == ("break", "compiled-op")


def test_warm_ups_redirect_to_the_null_block_is_a_change_of_meaning(replay):
    [finding] = replay(TABLES, "0.35.0", "0.36.0")
    assert outline([finding]) == [("warning", "changed", 4)]
    assert "gpu_worker.Worker._compile_or_warm_up_model" in finding["message"]
    added = [line for line in finding["diff"].splitlines() if line.startswith("+")]
    assert "+++ vllm/v1/worker/gpu/warmup.py (preserve_serving_state)" in added
    assert any(line.endswith("redirect_writes_to_null_block = True") for line in added)


def test_the_view_of_pinned_memory_became_a_hook(replay):
    [finding] = replay(VIEW, "0.35.0", "0.36.0")
    assert outline([finding]) == [("break", "patch", 3)]
    assert "`Platform.get_accelerator_view_from_cpu_tensor`" in finding["replacement"]
