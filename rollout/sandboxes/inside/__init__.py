"""The programs that run in and around a CPython sandbox.

Every episode starts them afresh, so they import only the quicker parts of the standard library (no pathlib).
"""
