"""Starting and restarting the ranks: the agent, torchrun, Slurm."""
