"""Tuning glibc's malloc, from which Paddle takes every CPU tensor."""

import ctypes
import mmap
import os
import platform
from functools import cache
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_MADV_HUGEPAGE = 14  # Some builds of Python lack the name.


@cache
def tune_allocator() -> None:
    """Speed up a CPU by having `malloc` keep freed memory, for the rest of this process's life."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        if _addresses_are_free():
            _ask_for_huge_pages(libc)


def spare_memory() -> None:
    """In place of `tune_allocator`: each large array goes back to the system as it is freed.

    A tuned heap keeps a hole for it, and grows when the next no longer fits in there.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 21)


def return_freed_memory() -> None:
    """Once, whether `malloc` is tuned or not."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _ask_for_huge_pages(libc: ctypes.CDLL) -> None:
    """They speed matmuls up by a tenth. The heap grows in addresses only: no page is touched."""
    size = os.sysconf("SC_PHYS_PAGES") // 2 * mmap.PAGESIZE
    libc.valloc.restype = ctypes.c_void_p
    if block := ctypes.c_void_p(libc.valloc(ctypes.c_size_t(size))):
        libc.madvise(block, ctypes.c_size_t(size), _MADV_HUGEPAGE)
        libc.free(block)


def _addresses_are_free() -> bool:
    """Not where a limit counts memory that is merely reserved."""
    import resource  # Windows has none.

    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    policy = Path("/proc/sys/vm/overcommit_memory")
    return limits == {resource.RLIM_INFINITY} and policy.exists() and policy.read_text() != "2\n"
