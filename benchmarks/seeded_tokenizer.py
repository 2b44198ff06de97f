"""A tokenizer of a model's size, for a grammar to mask. Its words are random."""

import random
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_END = "<|end|>"
_SPACE = "\u0120"  # as a byte-level vocabulary spells it


def write_tokenizer(folder: Path, size: int) -> None:
    """Write every byte, and then words of 2 to 9 letters, half of them after a space."""
    generator = random.Random(0)
    words = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), _END])
    while len(words) < size:
        letters = generator.choices(string.ascii_lowercase, k=generator.randint(2, 9))
        words[generator.choice(["", _SPACE]) + "".join(letters)] = None
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END).save_pretrained(folder)
