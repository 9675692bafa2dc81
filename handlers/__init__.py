"""Internal: for each kind of input, how to decode, join, split and encode it."""
