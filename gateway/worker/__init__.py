"""Internal: all that runs beside the model. It never imports the front."""
