"""The memory and the cores that this job may use. A scheduler or a container may grant less than there is."""

import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

# Linux's control groups: those of this process, and where their limits are told.
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def total_memory() -> int:
    """Return the bytes of the machine's memory, or the job's limit if that is lower."""
    return min([psutil.virtual_memory().total, *_memory_limits()])


def available_memory() -> int:
    """Return the bytes that this process can still take."""
    return max(min(psutil.virtual_memory().available, total_memory() - psutil.Process().memory_info().rss), 0)


def peak_memory() -> int:
    """Return the most bytes that this process has ever held."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    # macOS counts in bytes, and the others in kilobytes.
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def num_cores() -> int:
    """Return the cores that this process is bound to, or the job's quota if that is lower."""
    from joblib import cpu_count

    return cpu_count()


def _memory_limits() -> Iterator[int]:
    """Yield the limits of this process's control group and of those above it. SLURM sets that of the whole job."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        # The second version of control groups names no controllers.
        if controllers and "memory" not in controllers.split(","):
            continue
        root, file_name = (_GROUPS / "memory", "memory.limit_in_bytes") if controllers else (_GROUPS, "memory.max")
        group = PurePosixPath(name).relative_to("/")
        for file in (root / folder / file_name for folder in (group, *group.parents)):
            if file.exists() and (limit := file.read_text().strip()).isdecimal():
                yield int(limit)
