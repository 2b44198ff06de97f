"""Paged attention: a plan kernel, the attention kernel, and a merge of split-KV partials."""
