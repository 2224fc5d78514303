"""Running one `@cuda.jit` kernel on a GPU, compiled for the CPU, or in numba's simulator."""

from labkit.runtime.arguments import host_arguments, ranks_of
from labkit.runtime.backends import chosen_backend, cpu_backend
from labkit.runtime.counting import count_launches, observe_launches, record_launch
from labkit.runtime.cpu.compiling import WideningReport
from labkit.runtime.cpu.inference import infer_types
from labkit.runtime.cpu.recording import BadIndex, Failure, LoggedAccess, Memory, NotFinite, Record, Sync
from labkit.runtime.cpu.state import Site
from labkit.runtime.errors import CompileError, DeadlockError, InvalidKernelWarning
from labkit.runtime.geometry import MAX_BLOCKS, MAX_COOPERATIVE_THREADS, MAX_SHARED_BYTES, launch_shape
from labkit.runtime.jobs import run_jobs, runs_tuned, tuned, use_huge_pages
from labkit.runtime.launching import launch, launch_eagerly, record, widening_report
from labkit.runtime.workers import worker_count

__all__ = [
    "MAX_BLOCKS",
    "MAX_COOPERATIVE_THREADS",
    "MAX_SHARED_BYTES",
    "LoggedAccess",
    "BadIndex",
    "CompileError",
    "DeadlockError",
    "Failure",
    "InvalidKernelWarning",
    "Memory",
    "NotFinite",
    "Record",
    "Site",
    "Sync",
    "WideningReport",
    "chosen_backend",
    "count_launches",
    "cpu_backend",
    "host_arguments",
    "infer_types",
    "launch",
    "launch_eagerly",
    "launch_shape",
    "observe_launches",
    "ranks_of",
    "record",
    "record_launch",
    "run_jobs",
    "runs_tuned",
    "tuned",
    "use_huge_pages",
    "widening_report",
    "worker_count",
]
