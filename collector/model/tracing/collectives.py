"""Which ops are collectives, that is, work in which a worker exchanges data with others and may wait for them.

These tables serve every reader. A trace's own word counts first, then the op that launched a kernel, then its name.
"""

import re
from functools import lru_cache

# What a collective does, in any spelling: `all_reduce`, `AllReduce`, `all-reduce`, `allreduce`.
_OPERATION = r"(?:all[-_]?(?:reduce|gather|to[-_]?all|2all)|reduce[-_]?scatter)"
# A word begins after a separator or at a capital. `small_reduce` holds no `all_reduce`.
_WORD_START = r"(?:(?<![A-Za-z])|(?-i:(?=[A-Z][a-z])))"

# Searched in a kernel's name without its template arguments and parameters, whatever the case.
_KERNELS = {
    "NCCL, RCCL, MSCCL, MSCCL++ and other vendors' libraries": r"(?<![a-z])(?:(?:n|r|ms|h|x|m|one)ccl|cncl)",
    "oneCCL": r"\bccl::",
    "Ascend's HCCL": r"^hcom_",
    "NVSHMEM and rocSHMEM": r"(?:nv|roc)shmem|^barrier_on_stream_kernel",
    # The layout of a dispatch and the epilogues are work on the worker's own data.
    "DeepEP and its forks": r"\b(?:deep_ep|dpsk::ep|hybrid_ep|uccl)::(?!.*(?:layout|epilogue|mask_buffer))",
    "DeepEP in any namespace": r"\bint(?:er|ra)node(?:_ll)?::\w*(?:dispatch|combine|notify|barrier)(?!\w*layout)",
    "TensorRT-LLM's and FlashInfer's exchange of tokens": r"moeA2A(?:Lamport)?(?:Dispatch|Combine)",
    "MORI": r"\bEp(?:Dispatch|Combine)(?!CombineReset|CopyToStaging)",
    "Perplexity's kernels": r"^(?-i:(?:dispatch|combine)Kernel)$|\ba2a_(?:dispatch|combine)_(?:send|recv)",
    "the custom all-reduce of vLLM, SGLang and AITER": r"cross_device_reduce|quick_?reduce",
    "torch's symmetric memory": r"multimem_|symmetric_memory::(?:barrier|put_signal|wait_signal)",
    "Transformer Engine's user buffers": r"userbuffers_|kuserbuffers",
    "any kernel that is named for what it does": _WORD_START + _OPERATION,
}

# Matched at the start of the name of the innermost operator or annotation around a kernel's launch.
_LAUNCHERS = {
    "torch.distributed": r"record_param_comms$|c10d::(?!check_for_nan)|_?c10d_functional\w*::",
    "its backends": r"(?:nccl|rccl|xccl|hccl|ucc):",
    "torch's symmetric memory": r"symm_mem::(?!.*(?:matmul|_mm|memset))",
    "operators that are named for what they do": rf"(?!aten::|autograd::)\w+::(?!.*(?:matmul|gemm)).*?{_WORD_START}"
    + _OPERATION,
}

# Matched at the start of a host event's name.
_HOST_BACKENDS = r"(?:gloo|mpi):(?!:)|oneccl_bindings_for_pytorch::"  # these do the work on the host
_DEVICE_BACKENDS = r"(?:nccl|rccl|xccl|hccl):"  # these only queue the kernel that does the work

# Matched at the start of the type of a graph's node or of an XLA instruction, or of XProf's category.
_OP_TYPES = {
    "TensorFlow": r"Collective(?!Initialize|AssignGroup)|_?Nccl|CrossReplicaSum",
    "Horovod": r"Horovod(?:Grouped)?(?:Allreduce|Allgather|Alltoall|Broadcast|Reducescatter)",
    "XLA": rf"(?:xla)?(?:ragged[-_]?)?{_OPERATION}|(?:async[-_])?collective[-_]",
    "JAX": r"p(?:sum|max|min|permute|broadcast)(?![a-z])",
}

_KERNEL = re.compile("|".join(_KERNELS.values()), re.IGNORECASE)
_LAUNCHER = re.compile("|".join(_LAUNCHERS.values()), re.IGNORECASE)
_OP_TYPE = re.compile("|".join(_OP_TYPES.values()), re.IGNORECASE)
_HOST_BACKEND = re.compile(_HOST_BACKENDS)
_DEVICE_BACKEND = re.compile(_DEVICE_BACKENDS)
_ARGUMENTS = re.compile(r"[<(]")
_MANGLED = re.compile(r"_ZN?(?=L?[0-9])")
_LENGTH = re.compile(r"L?([0-9]{1,3})")
_MAX_NAME = 500  # what a kernel is stands at the start of its name


@lru_cache(maxsize=8192)
def is_collective_kernel(name: str) -> bool:
    """By the kernel's own name. The types of its arguments do not count: a plain copy may take an `ncclDataType_t`."""
    name = _demangled(name[:_MAX_NAME]).removeprefix("void ").replace("(anonymous namespace)::", "")
    function = _ARGUMENTS.split(name, maxsplit=1)[0]
    return _KERNEL.search(function) is not None


def _demangled(name: str) -> str:
    """A mangled name gives its namespaces and its function, each after its length: `_ZN4vllm6reduceIfEEv`."""
    start = _MANGLED.match(name)
    if not start:
        return name
    words, rest = [], name[start.end() :]
    while length := _LENGTH.match(rest):
        end = length.end() + int(length[1])
        words.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(word for word in words if not word.startswith("_GLOBAL__N"))


def launches_collectives(operator: str) -> bool:
    """Whether the kernels that this host op launches itself, and not through an op inside it, are collectives."""
    return _LAUNCHER.match(operator[:_MAX_NAME]) is not None


def is_host_collective(name: str) -> bool:
    return _HOST_BACKEND.match(name) is not None


def only_queues_collective(name: str) -> bool:
    return _DEVICE_BACKEND.match(name) is not None


def is_collective_type(op_type: str) -> bool:
    """For the ops of TensorFlow, XLA and JAX, such as `CollectiveReduce`, `all-reduce-start` and `psum`."""
    return _OP_TYPE.match(op_type) is not None
