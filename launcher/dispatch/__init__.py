"""Starting workers through torchrun, accelerate or Slurm, and stopping them."""
