"""Internal: TensorFlow Serving's REST API, and KServe v1."""
