"""Carpool's own route. Its bodies have no envelope."""

PATH = "/{name}"

BATCH_HEADER = "bentoml-is-batch-request"  # Whether a body is a list of items, or one item.
