"""Rows from Arrow tables (Parquet files and Hub data sets), without the nulls that Arrow pads objects with."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .errors import UserError

_BATCH_ROWS = 256


def parquet_rows(file: Path) -> Iterator[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(file) as table:
            for batch in table.iter_batches(_BATCH_ROWS):
                yield from _rows(batch)
    except pa.ArrowException as error:
        raise UserError(f"{file} cannot be read as Parquet: {error}") from None


def hub_rows(source: str) -> Iterator[dict[str, Any]]:
    for batch in load_from_hub(source).with_format("arrow").iter(_BATCH_ROWS):
        yield from _rows(batch)


def load_from_hub(source: str) -> Any:
    from datasets import load_dataset

    name, *rest = source.split(":")
    try:
        return load_dataset(name, rest[0] if len(rest) == 2 else None, split=rest[-1] if rest else "train")
    except Exception as error:  # datasets raises many unrelated types
        raise UserError(f"'{source}' is not a local path, and it cannot be loaded from the Hub: {error}") from None


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    import pyarrow as pa

    def restore(value: Any, kind: Any) -> Any:
        if value is None:
            return None
        if pa.types.is_struct(kind):
            # A struct has every key that any row has. A key that is null in all of them was written as null.
            kept = (field for field in kind if value[field.name] is not None or pa.types.is_null(field.type))
            return {field.name: restore(value[field.name], field.type) for field in kept}
        if pa.types.is_map(kind):
            return {key: restore(item, kind.item_type) for key, item in value}
        if isinstance(value, list):
            return [restore(item, kind.value_type) for item in value] if hasattr(kind, "value_type") else value
        return json.loads(value) if isinstance(kind, pa.JsonType) else value

    for row in batch.to_pylist():
        yield {field.name: restore(row[field.name], field.type) for field in batch.schema}
