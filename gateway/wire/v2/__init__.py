"""Internal: the Open Inference Protocol's messages and tensors."""
