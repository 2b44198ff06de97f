"""Multi-head latent attention (MLA), whose cache holds one latent vector a token for all heads.

A request with few new tokens is *absorbed*: its queries are projected into the latent space, and
attend there as MQA. For a longer one it takes fewer FLOPs to *expand* (up-project) the latents to
keys and values, and run MHA.
"""
