"""`tooltune serve`: an OpenAI-compatible server on the local engine, and a recording proxy."""
