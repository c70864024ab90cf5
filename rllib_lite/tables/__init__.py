"""Reading users' tables as people save them: CSV, JSON, Parquet, or a function that gives rows."""
