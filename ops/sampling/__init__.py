"""Sampling and logprobs, without sorting the vocabulary."""
