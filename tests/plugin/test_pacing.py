"""The paced scheduler's steps, on vLLM's real scheduler and without an engine."""

import pytest
from transformers import AutoConfig
from vllm import EngineArgs
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager

from tests.e2e.seeded import TINY
from tests.plugin.scheduling import Steps
from vllm_plugin.compat.graph_sizes import graph_sizes

pytestmark = pytest.mark.xdist_group("pacing")

STEP, LIMIT = 384, 8192
SIZES = graph_sizes(2048)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    settings = TINY | {"architectures": ["Qwen3ForCausalLM"], "max_position_embeddings": 1 << 15}
    AutoConfig.for_model("qwen3", **settings).save_pretrained(folder)
    return str(folder)


@pytest.fixture(params=["async", pytest.param("sync", marks=pytest.mark.slow)])
def start(model, request):
    def start(blocks=20_000, state_settings=None, pacing=None, **settings):
        usual = {"max_num_batched_tokens": LIMIT, "max_num_seqs": 256, "block_size": 16}
        usual["async_scheduling"] = request.param == "async"
        config = EngineArgs(
            model,
            skip_tokenizer_init=True,
            additional_config={"pacing": {"step_tokens": STEP} if pacing is None else pacing},
            **usual | settings,
        ).create_engine_config()
        config.compilation_config.prefill_cudagraph_capture_token_sizes = SIZES
        return Steps(config, blocks, state_settings)

    return start


def test_a_prompt_on_an_idle_server_goes_whole(start):
    steps = start()
    assert steps.chunks(steps.add(8000)) == [8000]


def test_prompts_that_want_one_token_are_not_paced_for_one_another(start):
    steps = start()
    for _ in range(3):
        assert steps.chunks(steps.add(1000, new_tokens=1)) == [1000]


@pytest.mark.parametrize("start", ["async", "sync"], indirect=True)
def test_a_prompt_fills_the_steps_of_decodes_and_delays_none(start):
    steps = start()
    decoding, prompt = steps.decoding(64), steps.add(1000)
    for chunk in 320, 320, 320, 40:
        assert steps.step() == dict.fromkeys(decoding, 1) | {prompt: chunk}


def test_a_decode_that_has_overtaken_a_prompt_is_in_every_step(start):
    steps = start(long_prefill_token_threshold=2048)
    prompt, short = steps.add(8000), steps.add(4)
    assert steps.step() == {prompt: 2048, short: 4}
    for chunk in 2048, 2048, 1856:
        assert steps.step() == {prompt: chunk, short: 1}


@pytest.mark.parametrize(("block_size", "overtaking"), [(128, 1), (256, 1), (528, 100)])
def test_decodes_that_got_in_behind_a_hybrids_prompt_are_in_every_step(
    start, block_size, overtaking
):
    """A chunk of whole blocks leaves some of the budget, which admits short requests."""
    steps = start(4000, {}, block_size=block_size, enable_prefix_caching=True)
    steps.add(4, new_tokens=12)
    steps.step()
    prompt = steps.scheduler.requests[steps.add(30_000)]
    short, admitted = {steps.add(4) for _ in range(overtaking)}, set()
    while prompt.num_computed_tokens < 30_000:
        step = steps.step().keys()
        assert admitted <= step
        admitted = short & step
    assert admitted == short


def test_without_pacing_the_same_prompt_goes_whole(start):
    steps = start(pacing=False)
    steps.decoding(64)
    assert steps.chunks(steps.add(1000)) == [1000]


def test_decodes_that_hide_the_weights_by_themselves_end_pacing(start):
    steps = start()
    steps.decoding(STEP // 2)
    assert steps.chunks(steps.add(1000)) == [1000]


def test_a_growing_queue_raises_the_step_through_the_graphs_sizes_to_vllms_budget(start):
    totals = []
    for waiting in 4, 8, 12, 28, 48, 68:
        steps = start()
        steps.decoding(10)
        for _ in range(waiting):
            steps.add(1000)
        totals.append(sum(steps.step().values()))
    assert totals == [STEP, 512, 768, 1792, 2048, LIMIT]


def test_a_long_prompt_starts_in_larger_steps(start):
    steps = start()
    steps.decoding(10)
    chunks = steps.chunks(steps.add(8000))
    assert chunks == sorted(chunks, reverse=True)
    assert chunks[0] == 512 - 10
    assert chunks[-2] == STEP - 10


def test_nobody_starves_under_arrivals_that_outrun_the_usual_step(start):
    steps = start()
    (decoding,), arrived, waits = steps.decoding(1), {}, []
    for now in range(60):
        arrived[steps.add(1500, new_tokens=2)] = now
        assert steps.step()[decoding] == 1
        done = [
            name for name in arrived if steps.scheduler.requests[name].num_computed_tokens >= 1500
        ]
        waits += [now - arrived.pop(name) for name in done]
    assert len(waits) >= 60 - steps.scheduler.pace.drain_steps
    assert max(waits) <= steps.scheduler.pace.drain_steps


def test_a_cached_prefix_is_no_backlog(start):
    steps, prefix = start(), [0] * 8000
    steps.chunks(steps.add(1, prefix=prefix))
    prompt = steps.add(1000, prefix=prefix)
    assert steps.step()[prompt] == STEP - 1


@pytest.mark.parametrize("full", [{"max_num_seqs": 11}, {"blocks": 100}])
def test_a_queue_that_there_is_no_room_for_does_not_raise_the_step(start, full):
    steps = start(**full)
    steps.decoding(10)
    for _ in range(40):
        steps.add(700)
    assert sum(steps.step().values()) == STEP


def test_an_urgent_request_does_not_wait_for_the_chunks_of_another(start):
    steps = start(scheduling_policy="priority")
    steps.decoding(10)
    idle = steps.add(1000, priority=5)
    steps.add(100, priority=5)
    assert steps.step()[idle] == STEP - 10
    urgent = steps.add(500, priority=1)
    assert steps.step()[urgent] == 500


def test_an_image_that_is_larger_than_a_step_stays_in_one_chunk(start):
    steps = start()
    scheduler = steps.scheduler
    scheduler.scheduler_config.disable_chunked_mm_input = True
    scheduler.max_num_encoder_input_tokens = LIMIT
    scheduler.encoder_cache_manager = EncoderCacheManager(LIMIT)
    steps.decoding(10)
    image = MultiModalFeatureSpec(None, "image", "an image", PlaceholderRange(20, 900))
    assert steps.chunks(steps.add(1000, mm_features=[image])) == [1000]


def test_a_hybrids_chunks_are_whole_blocks_even_if_one_is_larger_than_a_step(start):
    steps = start(state_settings={}, block_size=528, enable_prefix_caching=True)
    steps.decoding(10)
    assert steps.chunks(steps.add(3 * 528 + 100)) == [528, 528, 528, 100]


def test_a_prompt_that_must_be_cut_at_multiples_ends(start):
    """vLLM keeps its last token with the 64 before."""
    aligned = {"state_settings": {"prefill_chunk_alignment": 64}, "enable_prefix_caching": False}
    steps = start(pacing={"step_tokens": 32}, **aligned)
    steps.decoding(16 - 1)
    assert steps.chunks(steps.add(65)) == [65]


def test_a_block_that_no_graph_holds_ends_pacing(start):
    steps = start(state_settings={}, block_size=2048, enable_prefix_caching=True)
    steps.decoding(10)
    assert steps.chunks(steps.add(2 * 2048 + 100)) == [2 * 2048, 100]


def test_drafts_count_as_decodes(start):
    steps = start(speculative_config={"method": "ngram_gpu", "num_speculative_tokens": 3})
    steps.decoding(STEP // 2 // 4 - 2)
    assert len(steps.chunks(steps.add(1000))) > 1
    steps.decoding(1)
    assert steps.chunks(steps.add(1000)) == [1000]
