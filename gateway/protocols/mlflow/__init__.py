"""Internal: MLflow's scoring server, and SageMaker's container contract."""
