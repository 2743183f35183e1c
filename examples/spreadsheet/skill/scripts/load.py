"""Loads a JSON list of objects from stdin into the table `data` of /tmp/data.db, and describes it."""

import json
import sqlite3
import sys

import pandas

MAX_LISTED_VALUES = 8

try:
    table = pandas.DataFrame(json.load(sys.stdin))
except ValueError as error:
    sys.exit(f"Pipe in a JSON list of objects: {error}")
with sqlite3.connect("/tmp/data.db") as database:
    table.to_sql("data", database, if_exists="replace", index=False)
print(f"Loaded {len(table)} rows into the table data. Columns:")
for name, column in table.items():
    values = column.dropna().unique().tolist()
    print(f"{name}: {values if len(values) <= MAX_LISTED_VALUES else f'{min(values)} to {max(values)}'}")
