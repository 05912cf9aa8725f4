"""Turn a run into a folder that servers load: a PEFT adapter or a merged model, with all that serving needs."""

from .exporting import Format, export_run

__all__ = ["Format", "export_run"]
