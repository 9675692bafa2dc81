"""Internal: options, and the flags, variables and files that they come from."""
