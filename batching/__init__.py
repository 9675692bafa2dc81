"""Internal: queues, sizes, keys, deadlines, cost and bisection. Knows no format and no HTTP."""
