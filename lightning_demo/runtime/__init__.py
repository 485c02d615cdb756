"""What both front ends do around the optimizers: form workers, keep one model, watch for failures, and save."""
