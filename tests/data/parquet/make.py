"""Writes chats.parquet, in two row groups, as `datasets` writes chats whose messages differ."""

import pathlib

import pyarrow as pa
import pyarrow.parquet as pq

ROWS = [
    {"messages": [{"role": "user", "content": "é\n"}], "note": b"a\\b\n"},
    {"messages": [{"role": "assistant", "calls": [{"id": 1, "rate": 2.0}, {"ID": 2}]}]},
    {"messages": [], "note": b"\xff\x00"},
]
path = pathlib.Path(__file__).with_name("chats.parquet")
pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=2, store_schema=False)
