"""Whose span is the host's and whose the GPU's. A `stream` does not tell: Triton's calls on the host have one."""

from sdp_profile.readers.arrays import Array
from sdp_profile.readers.spans import Spans

RUNTIME_CATEGORIES = ("cuda_runtime", "cuda_driver", "runtime", "hip_runtime", "xpu_runtime", "xpu_driver")
OPERATOR_CATEGORIES = ("cpu_op", "operator", "")
_HOST_CATEGORIES = (*RUNTIME_CATEGORIES, *OPERATOR_CATEGORIES, "user_annotation", "python_function", "mtia_runtime")
_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_NO_ONES_WORK = ("gpu_user_annotation", "trace", "overhead")


def on_gpu(spans: Spans) -> Array:
    """Other accelerators have categories of their own, in which what runs on the device has a stream."""
    may_be = ~spans.in_categories((*_HOST_CATEGORIES, *_NO_ONES_WORK))
    mask: Array = spans.in_categories(_GPU_CATEGORIES) | (may_be & (spans.stream >= 0))
    return mask


def on_host(spans: Spans) -> Array:
    mask: Array = ~on_gpu(spans) & ~spans.in_categories((*_NO_ONES_WORK, "cuda_sync"))
    return mask
