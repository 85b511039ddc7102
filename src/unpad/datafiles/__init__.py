"""Users' JSONL, JSON, CSV, Parquet and text files, as streams of rows."""

from unpad.datafiles.open import DataFile, open_data
from unpad.datafiles.rows import BadRow, Row
from unpad.datafiles.tables import Dialect

__all__ = ["BadRow", "DataFile", "Dialect", "Row", "open_data"]
