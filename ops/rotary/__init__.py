"""Rotary embedding, alone or fused with the Q/K norm and the KV-cache write."""
