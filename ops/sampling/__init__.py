"""From logits to tokens, without sorting the vocabulary."""
