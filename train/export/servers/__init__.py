"""Code that runs inside other servers. An export carries a copy, with what it imports from `data`."""
