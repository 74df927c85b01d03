"""Helpers that several layers share: HTTP servers, access control, processes, threads, imports and logging."""
