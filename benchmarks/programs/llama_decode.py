"""transformers' Llama answers requests, with the KV cache that `generate` uses."""

import torch

from benchmarks.programs.program import Device
from benchmarks.workloads.models import llama
from benchmarks.workloads.workload import Size

SHAPE = {
    "hidden_size": 2048,
    "intermediate_size": 5504,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
}
SEQUENCES = 32
PROMPT_TOKENS = 128
ANSWER_TOKENS = (300, 100)


@torch.no_grad()
def decode(gpu: Device) -> None:
    gpu.start()
    model = llama(SHAPE, Size.FULL, torch.bfloat16).eval()
    for tokens in ANSWER_TOKENS:
        prompts = torch.zeros(SEQUENCES, PROMPT_TOKENS, dtype=torch.long, device="cuda")
        cache = model(prompts, use_cache=True, logits_to_keep=1).past_key_values
        for _ in range(tokens):
            model(prompts[:, :1], past_key_values=cache, use_cache=True)
        del cache
    gpu.empty_cache()
