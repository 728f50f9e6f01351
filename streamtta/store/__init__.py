"""This package reads and writes run folders: their records and their Parquet tables."""
