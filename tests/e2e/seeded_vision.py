"""Tiny seeded vision-language models, each with its family's processor on a made-up vocabulary."""

import base64
import io
import re
import string
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers
from PIL import Image

from tests.e2e.seeded import TINY, random_prompts, save_seeded
from tests.support import DEVICE

LETTERS = string.ascii_letters  # the first tokens, and the only ones that are sampled
TOWER = {"hidden_size": 32, "intermediate_size": 48}
TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"
)


def _tokenizer(**special):
    vocabulary = {letter: token for token, letter in enumerate(LETTERS)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    ends = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, extra_special_tokens=special, **ends
    )
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    return tokenizer


def _save(folder, processor, image_text, model_type, **settings):
    processor.chat_template = TEMPLATE.replace("IMAGE", image_text)
    processor.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    save_seeded(model, folder)
    model.get_output_embeddings().weight.data[len(LETTERS) :] *= 0.01
    model.save_pretrained(folder)
    return folder


def build_qwen(folder, model_type, text, **tower):
    """An image has a token for each 8 by 8 pixels."""
    names = {"image": "image_pad", "video": "video_pad"}
    names |= {name: name for name in ("vision_start", "vision_end")}
    tokenizer = _tokenizer(**{f"{name}_token": f"<|{word}|>" for name, word in names.items()})
    patches = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**patches),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**patches),
    )
    tower |= {"depth": 3, "num_heads": 2, "patch_size": 4, "num_position_embeddings": 36}
    return _save(
        folder, processor, "<|vision_start|><|image_pad|><|vision_end|>", model_type,
        text_config=text, vision_config=TOWER | tower | {"out_hidden_size": TINY["hidden_size"]},
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in names},
    )  # fmt: skip


def build_gemma3(folder, text):
    """An image has 36 tokens."""
    tokenizer = _tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<image>")
    images = transformers.Gemma3ImageProcessor(size={"height": 48, "width": 48})
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=36)
    tower = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 48, "patch_size": 4}
    ids = {name: getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")}
    _save(
        folder, processor, "<boi>", "gemma3", text_config=text, mm_tokens_per_image=36,
        vision_config=TOWER | tower | {"vision_use_head": False},
        **{f"{name}_token_index": token for name, token in ids.items()},
    )  # fmt: skip
    # vLLM reads the tower by the names that it has in Google's checkpoints.
    weights = safetensors.torch.load_file(path := folder / "model.safetensors")
    tower_name = re.compile(r"^vision_tower\.(?!vision_model)")
    weights = {tower_name.sub(r"\g<0>vision_model.", name): x for name, x in weights.items()}
    safetensors.torch.save_file(weights, path, {"format": "pt"})
    return folder


def _build_gemma4(folder, text, kind, model_type, vision):
    """`kind` starts the names of Transformers' classes. An image has up to 70 tokens."""
    names = "boi", "eoi", "image", "boa", "eoa", "audio"
    tokenizer = _tokenizer(**{f"{name}_token": f"<|{name}|>" for name in names})
    patches = {"patch_size": 4, "max_soft_tokens": 70}
    processor = getattr(transformers, f"{kind}Processor")(
        getattr(transformers, f"{kind}AudioFeatureExtractor")(),
        getattr(transformers, f"{kind}ImageProcessor")(**patches),
        tokenizer,
        getattr(transformers, f"{kind}VideoProcessor")(**patches),
        image_seq_length=70,
    )
    return _save(
        folder, processor, "<|image|>", model_type, text_config=text, vision_config=vision,
        video_token_id=processor.video_token_id,
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in names[:3]},
    )  # fmt: skip


def build_gemma4(folder, text):
    tower = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    tower |= {"head_dim": 16, "patch_size": 4, "position_embedding_size": 64}
    vision = TOWER | tower | {"default_output_length": 70}
    return _build_gemma4(folder, text, "Gemma4", "gemma4", vision)


def build_gemma4_unified(folder, text):
    """Gemma 4 12B's architecture, which embeds patches with no encoder."""
    embedder = {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70}
    vision = embedder | {"patch_size": 4, "num_soft_tokens": 70}
    return _build_gemma4(folder, text, "Gemma4Unified", "gemma4_unified", vision)


def letters(count, seed=0):
    return "".join(LETTERS[token] for token in random_prompts([count], len(LETTERS), seed)[0])


def picture(height, width):
    """Blotches, so that its tokens differ however it is scaled."""
    pixels = np.random.default_rng(height * width).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(pixels).resize((width, height))


def _as_content(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    part.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def chat(server, prompts, new_tokens=4):
    """Each prompt, a list of texts and pictures, with its greedy tokens and their scores."""

    def one(prompt):
        (choice,) = server.client.chat.completions.create(
            model="model",
            messages=[{"role": "user", "content": list(map(_as_content, prompt))}],
            max_completion_tokens=new_tokens,
            temperature=0,
            logprobs=True,
            extra_body={"ignore_eos": True, "return_token_ids": True},
        ).choices
        return prompt, choice.token_ids, [entry.logprob for entry in choice.logprobs.content]

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(one, prompts))


def transformers_scores(model, answers, dtype=torch.float32, causal=False, generation_masks=False):
    """Of the tokens that `chat` reported. `causal` hides from the mask which are an image's.

    `generation_masks` takes those that the model's class makes for `generate`. Gemma 4 12B's keep
    its full layers causal, as Transformers documents, and those of its bare `forward` do not.
    """
    processor = transformers.AutoProcessor.from_pretrained(model)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(
        model, dtype=dtype, attn_implementation="eager"
    ).to(DEVICE)
    values = []
    for prompt, tokens, _ in answers:
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in prompt
        ]
        text = processor.apply_chat_template([{"role": "user", "content": content}])
        text += "".join(LETTERS[token] for token in tokens[:-1])
        images = [part for part in prompt if not isinstance(part, str)] or None
        inputs = processor(text=[text], images=images, return_tensors="pt").to(DEVICE)
        if causal:
            for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
                inputs[name].zero_()
        if generation_masks:
            embeddings = torch.empty(*inputs.input_ids.shape, 0, dtype=dtype, device=DEVICE)
            inputs["attention_mask"] = reference.create_masks_for_generate(
                reference.config, embeddings, None, None, None, inputs.mm_token_type_ids
            )
        with torch.inference_mode():
            logits = reference(**inputs).logits[0, -len(tokens) :].float()
        values.append(logits.log_softmax(1)[range(len(tokens)), tokens].cpu())
    return torch.cat(values)


def assert_scores_equal(model, answers, **options):
    served = torch.tensor([value for *_, values in answers for value in values])
    expected = transformers_scores(model, answers, **options)
    torch.testing.assert_close(served, expected, rtol=0, atol=2e-4)
