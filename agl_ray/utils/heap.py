"""Tells glibc's allocator when to keep freed memory. With another C library this does nothing."""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4  # from malloc.h
_THREAD_HEAP_BYTES = 2**26


def huge_page_variables() -> dict[str, str]:
    """The environment in which a new process gets huge pages for its heap, and so far fewer page faults."""
    return {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")}


def keep_freed_memory() -> None:
    """By default a large tensor gets fresh pages each time, and faulting them in can take as long as its arithmetic."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_TOP_PAD, _THREAD_HEAP_BYTES)  # or a thread's heap is unmapped whenever it is empty


def return_free_memory() -> None:
    """The components take turns, so each hands back what it has freed as its turn ends."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
