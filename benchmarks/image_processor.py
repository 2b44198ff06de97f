"""Qwen's image processor on a dummy vocabulary, for a model that is only a `config.json`."""

from pathlib import Path

from benchmarks.checkpoint_shapes import Config

_SPECIAL = {"image": "image_pad", "video": "video_pad"}
_SPECIAL |= {name: name for name in ("vision_start", "vision_end")}


def write_processor(config: Config, folder: Path) -> None:
    import tokenizers
    import transformers

    full = getattr(transformers, config["architectures"][0]).config_class.from_dict(config)
    special = {f"{name}_token": f"<|{word}|>" for name, word in _SPECIAL.items()}
    words = [str(token) for token in range(full.text_config.vocab_size)]
    for name, word in special.items():
        words[getattr(full, f"{name}_id")] = word
    vocabulary = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, words[0])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(vocabulary), extra_special_tokens=special
    )
    # vLLM profiles memory on the largest image.
    pixels = {"shortest_edge": 64**2, "longest_edge": 1024**2}
    patches = {"patch_size": full.vision_config.patch_size, "size": pixels}
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**patches),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**patches),
    ).save_pretrained(folder)
