"""Our block tables beside vLLM's, through the same calls."""

from types import SimpleNamespace

import pytest
import torch
from vllm.v1.worker.gpu.block_table import BlockTables

from tests.support import DEVICE
from vllm_plugin.worker.block_tables import TritonBlockTables


@pytest.mark.parametrize(
    ("redirected", "blocks", "slots"),
    [(False, [1, 2], [*range(16, 36)]), (True, [0, 0], [*range(16), *range(4)])],
)
def test_a_warm_up_can_send_every_write_to_the_null_block(redirected, blocks, slots):
    def on_device(*values):
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    replaced = BlockTables([16], 2, 32, [4], torch.device(DEVICE))
    tables = TritonBlockTables(replaced, steps_in_flight=2)
    tables.redirect_writes_to_null_block = redirected
    tables.append_block_ids(1, ([1],), overwrite=True)
    tables.append_block_ids(1, ([2],), overwrite=False)
    tables.apply_staged_writes()
    lengths = {"query_start_loc": on_device(0, 20), "seq_lens": on_device(20)}
    sizes = {"num_reqs_after_padding": 1, "num_tokens_after_padding": 20}
    (table,), mapping = tables.prepare(
        SimpleNamespace(idx_mapping=on_device(1), **lengths, **sizes)
    )
    assert table[0, :2].tolist() == blocks
    assert mapping[0].tolist() == slots
