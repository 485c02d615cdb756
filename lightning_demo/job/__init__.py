"""What the front ends share: setting up a job, following its training loop, and giving its optimizers engines."""
