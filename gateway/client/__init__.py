"""Internal: the home of `carpool.Client` and `carpool.AsyncClient`."""
