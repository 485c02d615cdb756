#!/bin/bash
# From the repository's root: sbatch examples/train.sbatch
#SBATCH --job-name=lightning-demo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=01:00:00
set -e

# srun starts one process for each GPU, so no other launcher is needed. The ranks meet on the first node, at a port
# that follows from the job's number. To choose for yourself, or to name the network interface, set these:
# export MASTER_ADDR=10.0.0.1 MASTER_PORT=29500 NCCL_SOCKET_IFNAME=eth0 GLOO_SOCKET_IFNAME=eth0

# Try the links and the GPUs first. If a check fails, the job ends here.
srun lightning-demo doctor

export LIGHTNING_DEMO=demo  # or mtdao, or the path of a YAML file of options
srun python examples/train_accelerate.py
