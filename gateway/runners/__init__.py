"""Internal: the front's handle on workers, wherever they run."""
