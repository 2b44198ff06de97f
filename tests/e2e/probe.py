"""Mixed into the worker (--worker-extension-cls), so that tests can look inside a real server."""

import collections
import json
import os
import sys
from pathlib import Path

import torch

from vllm_plugin.compat.runner import metadata_builders


class Probe:
    def watch(self):
        """From now on count launches of our kernels, compiles, and replays of graphs."""
        import triton

        self.seen = seen = collections.defaultdict(collections.Counter)

        def counting(kind, name, function=None):
            def count(*args, **kwargs):
                seen[kind][name] += 1
                return function and function(*args, **kwargs)

            return count

        kernels = {
            id(value): value
            for module_name, module in list(sys.modules.items())
            if module_name.startswith(("vllm_plugin.ops", "vllm_target_"))
            for name, value in vars(module).items()
            if name.endswith("_kernel") and isinstance(value, triton.KernelInterface)
        }
        for kernel in kernels.values():
            kernel.add_pre_run_hook(counting("launches", kernel.fn.__name__.strip("_")))

        def compiled(*, fn, **_):
            seen["compiles"][f"{fn.module}.{fn.name}"] += 1

        triton.knobs.runtime.jit_post_compile_hook = compiled
        graphs = self.model_runner.cudagraph_manager
        graphs.run_fullgraph = counting("graphs", "full", graphs.run_fullgraph)
        graphs.run_pw_graph = counting("graphs", "piecewise", graphs.run_pw_graph)
        if fast := self.model_runner.fast_step:
            fast.graphs.run = counting("graphs", "whole step", fast.graphs.run)
        if folder := os.environ.get("PROBE_PLANNED_STEPS"):
            self._plan_prompts_as_a_graph_does(Path(folder, str(os.getpid())))

    def _plan_prompts_as_a_graph_does(self, mark):
        """Steps with prompts go through `MixedGraphs`, uncaptured, and leave a mark if they do."""
        from vllm.forward_context import get_forward_context

        from vllm_plugin.worker import mixed_graphs

        class Uncaptured:
            def __init__(self, forward, config):
                self.forward = forward

            @property
            def entries(self):
                return [get_forward_context().batch_descriptor]

            def __call__(self, **inputs):
                mark.touch()
                return self.forward(**inputs)

        mixed_graphs.BreakableCUDAGraphWrapper = Uncaptured
        model, graphs = self.model_runner.model, mixed_graphs.MixedGraphs(self.model_runner)
        graphs._model = forward = model.forward
        for builder in metadata_builders(self.model_runner):
            builder.graph_tokens = self.model_runner.max_num_tokens

        def step(*args, **inputs):
            metadata = get_forward_context().attn_metadata or {}
            has_prompts = any(
                getattr(each, "batch", each).max_query_len > 1 for each in metadata.values()
            )
            if get_forward_context().dp_metadata is not None:  # vLLM picks one kind for them all.
                (has_prompts,) = mixed_graphs.most_of_any_replica(has_prompts)
            return (graphs if has_prompts else forward)(*args, **inputs)

        model.forward = step

    def watch_sharing(self):
        """From now on count the steps that look for shared prefixes, on each path."""
        runner, seen = self.model_runner, self.seen["sharing_steps"]
        graphs, builder = runner.fast_step.graphs, next(metadata_builders(runner))
        run, plan = graphs.run, builder.plan

        def counting_run(rows):
            seen["whole step"] += graphs._cascade
            return run(rows)

        def counting_plan(batch):
            seen["mixed"] += batch.cascade and batch.max_query_len > 1
            return plan(batch)

        def counting_replay(**inputs):
            seen["mixed graph"] += 1
            return replay(**inputs)

        graphs.run, builder.plan = counting_run, counting_plan
        if mixed := runner.cudagraph_manager.breakable_cg_runner:
            replay, mixed._graphs[True] = mixed._graphs[True], counting_replay

    def sharing_steps(self):
        return dict(+self.seen["sharing_steps"])

    def watch_drafter(self):
        """From now on keep the model's states that EAGLE-3 is given, which is on the last stage."""
        self.states = []
        if drafter := getattr(self.model_runner.speculator, "model", None):
            combine = drafter.combine_hidden_states

            def keeping(states):
                self.states += states.tolist()
                return combine(states)

            drafter.combine_hidden_states = keeping

    def watch_drafts(self):
        """From now on keep every row of drafts that is proposed."""
        self.proposed, runner = [], self.model_runner
        sample, states = runner.sample_tokens, runner.req_states

        def keeping(grammars):
            output = sample(grammars)
            self.proposed += states.draft_tokens[list(states.index_to_req_id)].tolist()
            return output

        runner.sample_tokens = keeping

    def drafts(self):
        return self.proposed

    def drafters_states(self):
        return self.states

    def resources(self):
        """Bytes of the device: what torch holds, and the most that it used since the last call."""
        if self.device.type != "cuda":
            return {"pid": os.getpid(), "reserved": 0, "transient": 0}
        transient = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return {
            "pid": os.getpid(),
            "reserved": torch.cuda.memory_reserved(),
            "transient": transient,
        }

    def hide_images_as_a_graph_does(self):
        """What Qwen3-VL's forward decides in Python, a replay takes from a capture without any."""
        model, name = self.model_runner.get_model(), "deepstack_input_embeds_num_tokens"
        forward = model.forward

        def replay(*args, **kwargs):
            filled = getattr(model, name)
            setattr(model, name, 0)
            output = forward(*args, **kwargs)
            setattr(model, name, filled)
            return output

        model.forward = replay

    def take_inputs_as_a_graph_does(self):
        """A replay reads the tensors that it was captured with, and no others."""
        model, state = self.model_runner.get_model(), self.model_runner.model_state
        forward = model.forward

        def replay(input_ids, positions, **_):
            return forward(input_ids, positions, **state.prepare_dummy_inputs(1, len(input_ids)))

        model.forward = replay

    def forbid_waiting(self):
        torch.cuda.set_sync_debug_mode("error")

    def take_vllms_path(self):
        self.model_runner.is_warm = False

    def plant_a_wait(self):
        from vllm_plugin import ops

        plan = ops.plan_attention

        def wait_and_plan(query_start_loc, *args, **options):
            query_start_loc[0].item()
            return plan(query_start_loc, *args, **options)

        ops.plan_attention = wait_and_plan

    def log_report(self):
        """The API gives only the first replica's results, so each worker writes its own."""
        print("\nREPORT", json.dumps(self.report() | {"pid": os.getpid()}), flush=True)

    def report(self):
        import vllm

        import vllm_plugin.ops

        mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
        host = str(Path(vllm.__file__).resolve().parent) + "/"
        runner = self.model_runner
        builders = metadata_builders(runner)
        workspace = next((w for each in builders for w in getattr(each, "_workspaces", ())), None)
        return {
            **{kind: dict(self.seen[kind]) for kind in ("launches", "compiles", "graphs")},
            "compiled_modules": sorted(
                path for path in mapped if path.startswith(host) or "flashinfer" in path
            ),
            "flashinfer": "flashinfer" in sys.modules,
            "model": type(runner.get_model()).__name__,
            "fused": runner.has_fused_layers,
            "runner": type(runner).__name__,
            "async_scheduling": self.scheduler_config.async_scheduling,
            "ops": vllm_plugin.ops.__file__,
            "whole_step_sizes": runner.fast_step and runner.fast_step.graphs.sizes,
            "prompt_graphs": type(runner.cudagraph_manager.breakable_cg_runner).__name__,
            "prefill_rows": workspace and workspace.prefill.tile.rows,
        }
