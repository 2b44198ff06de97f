"""Few-layer models with seeded weights, built by Transformers, which also gives their answers."""

import random
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import DEVICE

TINY = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_hidden_layers": 2,
    "vocab_size": 320,
    "max_position_embeddings": 512,
}
# For decodes whose rounding is judged. A greedy token is the one that rounding favoured, so its
# error is above the usual, and greedy text repeats itself, so its errors are not independent.
SAMPLED = {"echo": False, "temperature": 1, "seed": 0}


def build_model(folder, model_type, dtype=torch.float32, **settings):
    """Weights are large enough, and norms and biases far enough from neutral, for all to matter."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, bos_token_id=1, eos_token_id=2, **settings)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    return save_seeded(model, folder)


def save_seeded(model, folder):
    learnt = ("score_correction_bias", "layer_scalar")
    biases = [bias for name, bias in model.named_buffers() if name.endswith(learnt)]
    for weight in *model.parameters(), *biases:
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
        elif weight.numel():
            weight.data.normal_(0, weight.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    return folder


def random_prompts(lengths, vocabulary, seed=0):
    generator = random.Random(seed)
    return [generator.choices(range(3, vocabulary), k=length) for length in lengths]


def complete(server, prompts, new_tokens, echo=True, model="model", together=False, **settings):
    """Greedy completions, all at once: each one's tokens, and the log-probabilities it was given.

    Those are of every token but the first, or without `echo`, of the new ones. `together` sends one
    request, or a GPU may answer one prompt before the next arrives.
    """
    settings = {"temperature": 0} | settings

    def scored(prompt, choice):
        given = zip(prompt[1:], choice.prompt_logprobs[1:], strict=True) if echo else []
        values = [entry[str(token)]["logprob"] for token, entry in given]
        return prompt + choice.token_ids, torch.tensor(values + choice.logprobs.token_logprobs)

    def request(batch):
        extras = {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
        if echo:
            extras["prompt_logprobs"] = 0
        choices = server.client.completions.create(
            model=model,
            prompt=batch,
            max_tokens=new_tokens,
            logprobs=0,
            extra_body=extras,
            **settings,
        ).choices
        return [scored(*pair) for pair in zip(batch, choices, strict=True)]

    if together:
        return request(prompts)
    with ThreadPoolExecutor(len(prompts)) as pool:
        return [answer for (answer,) in pool.map(request, ([prompt] for prompt in prompts))]


def transformers_log_probabilities(model, completions, dtype, change=None):
    """Of the same tokens as `complete` reported, in one tensor. `change` edits the config."""
    config = AutoConfig.from_pretrained(model)
    config.update(change or {})
    # Up to Transformers 5.22, Falcon's eager attention adds ALiBi twice.
    attention = "sdpa" if config.model_type == "falcon" else "eager"
    options = {"attn_implementation": attention, "experts_implementation": "eager"}
    reference = AutoModelForCausalLM.from_pretrained(model, config=config, dtype=dtype, **options)
    reference.to(DEVICE)
    values = []
    for tokens, served in completions:
        tokens = torch.tensor(tokens, device=DEVICE)
        with torch.inference_mode():
            everything = reference(tokens[None, :-1]).logits[0].float().log_softmax(-1)
        values.append(everything.gather(1, tokens[1:, None])[-len(served) :, 0].cpu())
    return torch.cat(values)


def assert_equal_in_fp32(model, completions, change=None):
    expected = transformers_log_probabilities(model, completions, torch.float32, change)
    served = torch.cat([values for _, values in completions])
    torch.testing.assert_close(served, expected, rtol=0, atol=2e-4)


def assert_as_close_as_transformers_bf16(model, completions):
    exact = transformers_log_probabilities(model, completions, torch.float32)
    theirs = transformers_log_probabilities(model, completions, torch.bfloat16)
    assert_errors_alike(torch.cat([values for _, values in completions]), theirs, exact)


def assert_errors_alike(ours, theirs, exact):
    our_error, their_error = (ours - exact).abs().mean(), (theirs - exact).abs().mean()
    print(f"mean error of {len(ours)}: {our_error:.5f}, the reference in bf16 {their_error:.5f}")
    # Both means are estimates from a few hundred samples or more, good to about 5% each.
    assert our_error <= 1.1 * their_error
