"""The decoder as vLLM sees it, with its interfaces for pipeline stages, LoRA and EAGLE-3."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeAlias

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import (
    EagleModelMixin,
    SupportsEagle3,
    SupportsLoRA,
    SupportsPP,
    SupportsQuant,
)
from vllm.model_executor.models.utils import (
    AutoWeightsLoader,
    PPMissingLayer,
    make_empty_intermediate_tensors_factory,
    make_layers,
    maybe_prefix,
    spec_decode_needs_target_embed,
)
from vllm.sequence import IntermediateTensors

from vllm_plugin.compat.drafters import states_of_earlier_stages
from vllm_plugin.models import checkpoints
from vllm_plugin.models.coverage import describe
from vllm_plugin.models.layer import DecoderLayer
from vllm_plugin.models.norms import Norm
from vllm_plugin.models.products import TritonLogitsProcessor

_STREAM = "hidden_states"  # what one pipeline stage hands to the next
_Output: TypeAlias = torch.Tensor | tuple[torch.Tensor, list[torch.Tensor]] | IntermediateTensors


class Decoder(nn.Module, EagleModelMixin):
    supports_aux_hidden_states_over_pp = True
    aux_hidden_state_layers: tuple[int, ...]  # the mixin's, as is the next
    pack_local_aux_hidden_states: Callable[[list[torch.Tensor]], dict[str, torch.Tensor]]

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        family = describe(vllm_config.model_config)
        assert family is not None, "only `preferring_decoder` leads here"
        self.family = family
        # Gemma was trained with this scale rounded to the model's dtype.
        self._embedding_scale = torch.tensor(family.embedding_scale, device="cpu").item()
        self.is_first, self.is_last = get_pp_group().is_first_rank, get_pp_group().is_last_rank

        self.embed_tokens: nn.Module = PPMissingLayer()
        shared = config.tie_word_embeddings or spec_decode_needs_target_embed(vllm_config)
        if self.is_first or (self.is_last and shared):
            self.embed_tokens = VocabParallelEmbedding(
                config.vocab_size,
                config.hidden_size,
                quant_config=vllm_config.quant_config,
                prefix=f"{prefix}.embed_tokens",
            )
        self.embed_positions: Any = None
        if not family.ropes:
            sizes = config.max_position_embeddings, config.hidden_size
            self.embed_positions = nn.Embedding(*sizes) if self.is_first else PPMissingLayer()
        self.start_layer, self.end_layer, self.layers = make_layers(
            config.num_hidden_layers,
            lambda prefix: DecoderLayer(vllm_config, family, prefix),
            f"{prefix}.layers",
        )
        self.norm: Any = PPMissingLayer()
        if self.is_last:
            self.norm = Norm(family, config.hidden_size)

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        embedded = self.embed_tokens(input_ids)
        return embedded if self._embedding_scale == 1 else embedded.mul_(self._embedding_scale)

    def forward(
        self, stream: torch.Tensor, positions: torch.Tensor, received: IntermediateTensors | None
    ) -> _Output:
        """The layers change `stream` in place, so a drafter gets copies of it."""
        if self.is_first and self.family.input_scale != 1:
            stream *= self.family.input_scale
        if self.is_first and self.embed_positions is not None:
            stream += self.embed_positions(positions)
        wanted = self.aux_hidden_state_layers  # each the number of layers before it
        for_drafter = [stream.clone()] if self.is_first and 0 in wanted else []
        for index in range(self.start_layer, self.end_layer):
            self.layers[index](stream, positions)
            if index + 1 in wanted:
                for_drafter.append(stream.clone())
        if not self.is_last:
            states = self.pack_local_aux_hidden_states(for_drafter)
            return IntermediateTensors({_STREAM: stream, **states})
        out = self.norm(stream)
        for_drafter = states_of_earlier_stages(self, received) + for_drafter
        return (out, for_drafter) if for_drafter else out


class TritonDecoderForCausalLM(nn.Module, SupportsLoRA, SupportsPP, SupportsEagle3, SupportsQuant):
    hf_to_vllm_mapper = checkpoints.STACKING
    packed_modules_mapping: ClassVar[dict[str, list[str]]] = checkpoints.PACKED_MODULES
    embedding_modules: ClassVar[dict[str, str]] = {
        "embed_tokens": "input_embeddings",
        "lm_head": "output_embeddings",
    }

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        self.model = Decoder(vllm_config, maybe_prefix(prefix, "model"))
        self.logits_processor = TritonLogitsProcessor(
            config.vocab_size,
            scale=self.model.family.logit_scale,
            soft_cap=self.model.family.logit_cap,
        )
        self.make_empty_intermediate_tensors = make_empty_intermediate_tensors_factory(
            [_STREAM], config.hidden_size
        )
        self.lm_head: nn.Module = PPMissingLayer()
        if self.model.is_last:
            head = ParallelLMHead(
                config.vocab_size,
                config.hidden_size,
                quant_config=vllm_config.quant_config,
                prefix=maybe_prefix(prefix, "lm_head"),
            )
            tied = config.tie_word_embeddings
            self.lm_head = head.tie_weights(self.model.embed_tokens) if tied else head

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model.embed_input_ids(input_ids)

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> _Output:
        given = inputs_embeds if intermediate_tensors is None else intermediate_tensors[_STREAM]
        stream = self.embed_input_ids(input_ids) if given is None else given.clone()
        return self.model(stream, positions, intermediate_tensors)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        family = self.model.family
        renamed = checkpoints.with_our_names(weights, self.config, family)
        return AutoWeightsLoader(self).load_weights(renamed, mapper=checkpoints.stacking(family))
