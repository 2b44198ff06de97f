"""Multi-head latent attention (MLA), whose cache holds one short vector a token for all heads.

A request with few new tokens is *absorbed*: its queries are moved into the latent space, and attend
there. For a longer one that costs more arithmetic than to *expand* the latents to keys and values.
"""
