"""Supply what Python 3.12 and torch 2.11 lack. `benchmarks.stage` puts this in its copy of the package."""

import functools
import os
import tarfile

import torch
import torch._dynamo


def without(function, keyword):
    @functools.wraps(function)
    def call(*arguments, **keywords):
        keywords.pop(keyword, None)
        return function(*arguments, **keywords)

    return call


def capabilities():
    return {"avx512_bf16": torch.cpu._is_avx512_bf16_supported(), "avx512_vnni": torch.cpu._is_vnni_supported()}


os.process_cpu_count = lambda: len(os.sched_getaffinity(0))
tarfile.open = without(tarfile.open, "stream")
torch.compile = without(torch.compile, "isolate_recompiles")
# In place of isolation, every variant fits under one limit.
torch._dynamo.config.recompile_limit = 256
if not hasattr(torch.cpu, "get_capabilities"):
    torch.cpu.get_capabilities = capabilities
