"""vLLM's CPU worker with our kernels. It loses in sleep what a GPU's would lose, and can log what it does."""

import json
import multiprocessing
import os
from pathlib import Path

import torch

from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip

from vllm import _custom_ops, envs
from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadataBuilder

from vllm_on_cpu import kernels

_build = CPUAttentionMetadataBuilder.build


def _build_with_image_ranges(self, common_prefix_len, common_attn_metadata, fast_build=False):
    """vLLM's CPU attention ignores where the images are. Its GPU attention gets them from this same field."""
    metadata = _build(self, common_prefix_len, common_attn_metadata, fast_build)
    metadata.scheduler_metadata = common_attn_metadata.mm_req_doc_ranges
    return metadata


CPUAttentionMetadataBuilder.build = _build_with_image_ranges
_custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_custom_ops.cpu_attn_reshape_and_cache = kernels.reshape_and_cache
_custom_ops.cpu_attention_with_kv_cache = kernels.attention


class Worker(CPUWorker):
    _asleep = frozenset()

    def init_device(self):
        super().init_device()
        started_by = type(multiprocessing.current_process()).__name__
        self._log("start", started_by=started_by, needs_nvcc=envs.VLLM_USE_FLASHINFER_SAMPLER)

    def sleep(self, level=1):
        """At both levels the cache is lost, and at level 2 the weights too."""
        self._asleep = frozenset({"weights", "kv_cache"})
        with torch.inference_mode():
            for cache in self.model_runner.kv_caches:
                cache.zero_()
            for weights in self.model_runner.model.parameters() if level == 2 else ():
                weights.fill_(torch.nan)
        self._log("sleep")

    def wake_up(self, tags=None):
        self._asleep -= set(tags or self._asleep)
        self._log("wake")

    def execute_model(self, scheduler_output):
        if requests := scheduler_output.scheduled_new_reqs:
            assert not self._asleep, f"A request came while the engine's {sorted(self._asleep)} slept"
            self._log("generate", seeded=any(each.sampling_params.seed is not None for each in requests))
        return super().execute_model(scheduler_output)

    def _log(self, event, **more):
        if log := os.environ.get("VLLM_ON_CPU_LOG"):
            where = {"pid": os.getpid(), "gpus": os.environ["CUDA_VISIBLE_DEVICES"], "model": self.model_config.model}
            with Path(log).open("a") as file:
                print(json.dumps({"event": event, **where, **more}), file=file)
