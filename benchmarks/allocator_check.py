"""Makes sure, after a run, that its figures are those of the allocator asked for."""

import ctypes

from benchmarks import gpusim
from benchmarks.runs import Allocator


def require_served_by(allocator: Allocator) -> None:
    if allocator.gpumem_mode == "replace":
        # Once it has started, GPUMEM_STRICT keeps it from stepping aside.
        is_serving = ctypes.CDLL(None).gpumem_stats(None, 0) == 1
    else:
        has_mapped = gpusim.counts().calls.get("cuMemCreate", 0) > 0
        is_serving = has_mapped == allocator.expandable_segments
    if not is_serving:
        raise RuntimeError(f"the {allocator.name} allocator is not the one in use")
