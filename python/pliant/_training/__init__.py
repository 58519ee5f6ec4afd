"""Training: objectives, optimizer state, batches and ranks."""
