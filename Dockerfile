# vLLM with the plugin, for NVIDIA GPUs. This image has been linted, but never built.
# docs/deployment.md shows how to add a warm kernel cache.

# Empty, unless the build is given `--build-context kernel-cache=FOLDER`.
FROM scratch AS kernel-cache

# CUDA's libraries come as wheels, and the driver from the node.
FROM python:3.12-slim-bookworm

# Triton builds its launchers from C.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 vllm \
    && install --directory --owner vllm /var/cache/vllm-plugin /home/vllm/.cache \
        /home/vllm/.cache/huggingface

# Without bytecode, each start takes a minute more.
RUN --mount=type=bind,target=/source,rw \
    pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode /source

# With the target named, a container that got no GPU stops instead of serving on its CPU.
# Some clusters mount the driver under /usr/local/nvidia.
ENV VLLM_TRITON_TARGET=cuda \
    TRITON_CACHE_DIR=/var/cache/vllm-plugin/triton \
    VLLM_CACHE_ROOT=/var/cache/vllm-plugin/vllm \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

COPY --from=kernel-cache --chown=10001 / /var/cache/vllm-plugin/

USER 10001
WORKDIR /home/vllm
EXPOSE 8000
HEALTHCHECK --start-period=15m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["vllm", "serve"]
