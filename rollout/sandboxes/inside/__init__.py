"""The programs that run in and around a CPython sandbox.

Every episode starts them afresh, so they import only the quickest parts of the standard library: no pathlib or json,
and the C halves of socket and signal, whose Python halves would add a fifth to the start.
"""
