"""The model runner: vLLM's Model Runner V2, loading our decoder and warming up our kernels."""

from typing import Any

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin.attention.metadata import PagedMetadataBuilder
from vllm_plugin.models import preferring_decoder


class TritonModelRunner(GPUModelRunner):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with preferring_decoder(self.model_config):
            super().load_model(*args, **kwargs)

    def warm_up_attention(self) -> None:
        """Compile the kernels for long prompts and split keys, which vLLM's dummy steps miss."""
        builders = [
            builder
            for groups in self.attn_groups
            for group in groups
            for builder in group.metadata_builders
            if isinstance(builder, PagedMetadataBuilder)
        ]
        for builder in builders:
            builder.warming_up = True
        try:
            self._dummy_run(min(self.max_num_tokens, 128), skip_eplb=True)
        finally:
            for builder in builders:
                builder.warming_up = False
