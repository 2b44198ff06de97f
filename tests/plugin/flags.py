"""Every engine flag of `vllm serve`, by what becomes of it on the plugin.

Those that do nothing are listed in vllm_plugin/refusals/idle_flags.py.
"""

# An example of each, which must stop the start with the flag's name.
REFUSED = {
    "enable-nccl-comm-suspend": "--enable-sleep-mode",
    "checkpoint-prepare-on-startup": "--enable-sleep-mode",
    "enable-cumem-allocator": "",
    "ec-transfer-config": '{"ec_connector":"ECExampleConnector","ec_role":"ec_both"}',
    "offload-group-size": "2",
    "decode-context-parallel-size": "2 -tp 4",
    "prefill-context-parallel-size": "2",
    "enable-elastic-ep": "--enable-eplb --enable-expert-parallel -tp 2",
    "enable-eplb": "--enable-expert-parallel -tp 2",
    "enable-dbo": "",
    "ubatch-size": "2",
    "enable-fault-tolerance": "-dp 2 --data-parallel-rank 0",
    "enable-batch-sharded-sampling": "-tp 2",
    "model-share-config": "{}",
    "kv-sharing-fast-prefill": "",
    "use-replayssm": "",
    "enable-mamba-cache-stochastic-rounding": "--mamba-ssm-cache-dtype float16",
    "diffusion-config": '{"canvas_length":32}',
    "engram-config": "{}",
    "enable-layerwise-nvtx-tracing": "",
    "mm-encoder-only": "",
    "mm-encoder-attn-dtype": "fp8",
}

# The same, but other values work.
PARTLY_REFUSED = {
    "attention-config": '{"hisparse_config":{}}',
    "block-size": "8",
    "kv-cache-dtype": "fp8_e5m2",
    "load-format": "tensorizer",
    "compilation-config": '{"mode":3}',
    "worker-cls": "vllm.v1.worker.gpu_worker.Worker",
    "numa-bind": "",
    "cpu-offload-gb": "1 --enable-sleep-mode",
    "kv-transfer-config": '{"kv_connector":"ExampleConnector","kv_role":"kv_both"}',
    "sleep-mode-backend": "criu",
    "weight-transfer-config": '{"backend":"sparse_nccl"}',
    "enable-lora": "--quantization fp8_per_tensor",
}

# An example of each flag that picks one of stock's kernels, and is dropped with a warning.
KERNEL_CHOICES = {
    "attention-backend": "FLASHINFER",
    "mm-encoder-attn-backend": "FLASH_ATTN",
    "moe-backend": "deep_gemm",
    "linear-backend": "cutlass",
    "all2all-backend": "deepep_low_latency",
    "gdn-prefill-backend": "flashinfer",
    "kda-prefill-backend": "flashkda",
    "kda-decode-backend": "flashinfer",
    "mamba-backend": "flashinfer",
    "mamba-prefill-backend": "flashinfer",
    "mamba-ssu-algorithm": "vertical",
    "ir-op-priority": '{"rms_norm":["vllm_c"]}',
    "enable-flashinfer-autotune": "",
    "monokernel": "",
}

# They reach the worker, and the plugin's code or vLLM's portable code heeds them.
IN_THE_WORKER = """
    model runner convert dtype seed max-model-len enforce-eager model-impl model-class-overrides
    quantization quantization-config allow-deprecated-quantization disable-sliding-window
    pooler-config logits-processors max-logprobs logprobs-mode use-fp64-gumbel return-sampling-mask
    enable-trace-replay masked-token-ids watermark-config enable-prompt-embeds
    download-dir safetensors-load-strategy safetensors-prefetch-num-threads ignore-patterns
    safetensors-prefetch-block-size model-loader-extra-config use-tqdm-on-load pt-load-map-location
    shuffle-safetensors-files tensor-parallel-size pipeline-parallel-size data-parallel-size
    enable-expert-parallel enable-ep-weight-filter expert-placement-strategy device-ids
    disable-custom-all-reduce disable-nccl-for-dp-synchronization distributed-timeout-seconds
    cpu-distributed-timeout-seconds worker-extension-cls gpu-memory-utilization
    kv-cache-memory-bytes enable-extensible-kv-cache num-gpu-blocks-override
    kv-cache-dtype-skip-layers disable-hybrid-kv-cache-manager mamba-cache-dtype mamba-cache-mode
    mamba-ssm-cache-dtype mamba-block-size enable-mamba-shared-prefix-checkpoint
    max-num-batched-tokens max-num-seqs async-scheduling async-scheduling-depth
    language-model-only enable-mm-embeds mm-encoder-tp-mode skip-mm-profiling video-pruning-rate
    video-pruning-method mm-ipc-gpu-memory-gb mm-device-do-normalize max-loras max-lora-rank
    max-expert-lora-rank enable-mixed-moe-lora-format enable-moe-shared-loras
    lora-dtype enable-tower-connector-lora max-cpu-loras fully-sharded-loras
    lora-target-modules enable-lora-embedding-modules specialize-active-lora max-lora-cls-labels
    speculative-config spec-method spec-model spec-tokens cudagraph-capture-sizes
    max-cudagraph-capture-size optimization-level performance-mode kernel-config additional-config
    profiler-config cudagraph-metrics enable-logging-iteration-details jit-monitor-mode
    jit-monitor-verbose release-weight-page-cache enable-return-routed-experts aux-output-config
    enable-sleep-mode sleep-preserve-parameter-names kv-offloading-size kv-offloading-backend
    cpu-offload-params offload-backend
"""

# The front end, the scheduler or an executor heeds them, and those are vLLM's own.
NEVER_REACH_THE_PLUGIN = """
    tokenizer tokenizer-mode tokenizer-revision skip-tokenizer-init trust-remote-code revision
    code-revision hf-config-path hf-token hf-overrides config-format served-model-name
    allowed-local-media-path allowed-media-domains generation-config override-generation-config
    io-processor-plugin renderer-num-workers reasoning-parser reasoning-parser-plugin
    reasoning-config structured-outputs-config distributed-executor-backend master-addr master-port
    nnodes node-rank numa-bind-nodes numa-bind-cpus data-parallel-rank data-parallel-start-rank
    data-parallel-size-local data-parallel-address data-parallel-rpc-port data-parallel-backend
    data-parallel-coordinator-startup-timeout-seconds data-parallel-hybrid-lb
    data-parallel-external-lb data-parallel-multi-port-external-lb dp-sync-interval
    enable-shm-tensor-arena max-parallel-loading-workers ray-workers-use-nsight
    enable-prefix-caching prefix-caching-hash-algo prefix-cache-retention-interval prefix-match-unit
    limit-mm-per-prompt media-io-kwargs mm-processor-kwargs mm-processor-cache-gb
    mm-processor-cache-type mm-hasher-algorithm mm-shm-cache-max-object-size-mb
    mm-shm-cache-buffer-name interleave-mm-strings mm-tensor-ipc mm-processor-device
    default-mm-loras logging-config log-config-file log-level show-hidden-metrics-for-version
    otlp-traces-endpoint collect-detailed-traces per-request-spec-decode-metrics kv-cache-metrics
    kv-cache-metrics-sample custom-histogram-buckets enable-mfu-metrics max-num-scheduled-tokens
    max-num-active-seqs max-num-queued-reqs max-num-queued-tokens long-prefill-token-threshold
    long-prefill-token-threshold-adaptive pp-microbatch-min-tokens scheduling-policy
    enable-chunked-prefill disable-chunked-mm-input encoder-cache-size scheduler-cls
    scheduler-reserve-full-isl watermark prefill-schedule-interval cache-aware-admission-window
    cache-aware-admission-threshold stream-interval kv-events-config ec-events-config
    ec-manager-config watchdog-config disable-log-stats aggregate-engine-logging
    fail-on-environ-validation shutdown-timeout enable-log-requests enable-prefill-hold
    prefill-hold-ttft-weight prefill-hold-max-wait max-num-inflight-kv-loads
    max-async-kv-loads-per-step
"""
