"""The GPU that a process without one claims to have."""

from dataclasses import dataclass

# Name, multiprocessors, and the shared memory that one block may have.
_MODELS = {
    80: ("A100", 108, 166912),
    86: ("A10", 72, 101376),
    89: ("L40S", 142, 101376),
    90: ("H100", 132, 232448),
    100: ("B200", 148, 232448),
    120: ("GeForce RTX 5090", 170, 101376),
}


@dataclass(frozen=True)
class Properties:
    """What `torch.cuda.get_device_properties` returns."""

    name: str
    major: int
    minor: int
    multi_processor_count: int
    shared_memory_per_block_optin: int
    shared_memory_per_multiprocessor: int
    shared_memory_per_block: int = 49152
    total_memory: int = 80 << 30
    L2_cache_size: int = 50 << 20
    max_threads_per_block: int = 1024
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32


def properties(arch: int) -> Properties:
    name, processors, shared = _MODELS.get(arch, (f"sm_{arch}", *_MODELS[90][1:]))
    return Properties(f"NVIDIA {name}", arch // 10, arch % 10, processors, shared, shared + 1024)
