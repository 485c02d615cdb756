"""What stays equal between the ranks' copies of a model: weights, buffers, and gradients within a worker."""
