"""Reads the files that the planning commands take. `contents.read` is the way in.

Nothing here does I/O: the caller passes the bytes.
"""
