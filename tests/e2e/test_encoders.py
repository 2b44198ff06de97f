"""Non-causal attention and cross-attention, on real weights."""

import pytest
import requests
import torch
from transformers import AutoFeatureExtractor, WhisperForConditionalGeneration

from tests.e2e.hub import commit_of
from tests.e2e.offline import generate_offline
from tests.e2e.server import serve

pytestmark = pytest.mark.slow

TEXTS = ["Paris is the capital of France.", "Tides follow the moon, " * 9, "Yes"]


def test_embeddings_equal_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    with serve(name, "--revision", commit_of(name), "--dtype", "float32") as server:
        served = server.client.embeddings.create(model="model", input=TEXTS).data
        assert "attention_kernel" in server.call("report")["launches"]
    model = SentenceTransformer(name, revision=commit_of(name), device="cpu")
    expected = model.encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(torch.tensor([answer.embedding for answer in served]), expected)


def test_a_reranker_gives_sentence_transformers_scores():
    from sentence_transformers import CrossEncoder

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What is the capital of France?"
    with serve(name, "--revision", commit_of(name), "--dtype", "float32") as server:
        server.call("take_inputs_as_a_graph_does")
        body = {"model": "model", "query": query, "documents": TEXTS}
        results = requests.post(f"{server.url}/v1/rerank", json=body).json()["results"]
    model = CrossEncoder(name, revision=commit_of(name), device="cpu")
    scores = model.predict([(query, text) for text in TEXTS])
    served = {result["index"]: result["relevance_score"] for result in results}
    assert served == pytest.approx(dict(enumerate(scores.tolist())), abs=2e-4)


def test_whisper_hears_what_transformers_hears(tmp_path):
    """Two sounds in one batch, so that each must attend to its own."""
    name, start = "openai/whisper-tiny", [50258, 50259, 50359, 50363]
    seconds = torch.arange(32_000) / 16_000
    sounds = [(2000 * seconds**2).sin().numpy(), ((900 * seconds).sin() * seconds / 4).numpy()]
    prompts = [
        {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (sound, 16_000)}},
            "decoder_prompt": {"prompt_token_ids": start},
        }
        for sound in sounds
    ]
    answers = generate_offline(tmp_path, name, prompts, revision=commit_of(name), max_num_seqs=8)
    model = WhisperForConditionalGeneration.from_pretrained(name, revision=commit_of(name))
    listen = AutoFeatureExtractor.from_pretrained(name, revision=commit_of(name))
    for sound, (tokens, served) in zip(sounds, answers, strict=True):
        heard = listen(sound, sampling_rate=16_000, return_tensors="pt")
        logits = model(**heard, decoder_input_ids=torch.tensor([start + tokens[:-1]])).logits
        expected = logits[0, -len(tokens) :].log_softmax(1)[range(len(tokens)), tokens]
        torch.testing.assert_close(served, expected, rtol=0, atol=2e-4)
