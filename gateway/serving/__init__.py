"""Internal: the models in service, and a request's way into their queues and back."""
