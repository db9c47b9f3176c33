"""A training run whose every bit is repeatable. Prints its losses exactly, as JSON.

It works the allocator hard: lengths vary, batches arrive on a side stream, and the cache is emptied
part-way. Any block that is reused or unmapped too early changes a loss.
"""

import json
import os
import sys
import time

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

VOCABULARY = 4096


def main(steps):
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 512), encoder, nn.Linear(512, VOCABULARY)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    loader = torch.cuda.Stream()

    losses = []
    for step in range(steps):
        batch = torch.randint(VOCABULARY, (16, int(torch.randint(64, 768, ())))).pin_memory()
        with torch.cuda.stream(loader):
            tokens = batch.cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(loader)
        tokens.record_stream(torch.cuda.current_stream())

        with sdpa_kernel(SDPBackend.MATH):
            logits = model(tokens)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())  # Not read yet, so that the host runs ahead of the GPU.
        if step == steps // 2:
            torch.cuda.empty_cache()
    print(json.dumps([loss.item().hex() for loss in losses]))
    # PyTorch's backward thread needs the GIL once more, and aborts if Python is shutting down.
    time.sleep(0.5)


if __name__ == "__main__":
    main(int(sys.argv[1]))
