"""What both front ends do around the optimizers: take them over, keep one model, shard, save and report."""
