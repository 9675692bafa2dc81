"""DataFrames and Series."""
