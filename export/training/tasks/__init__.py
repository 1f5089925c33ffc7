"""Training tasks. Each defines the batches, the loss and the validation of one recipe."""
