# yaml-language-server: $schema=recipe.schema.json
# Every weight of Qwen3-8B, on two Slurm nodes with four 80 GB GPUs each. Run it on the login node,
# with `output` on a file system that the nodes share. It requeues itself until it is done.
model: Qwen/Qwen3-8B
output: runs/qwen3-8b-full
method: full
data:
  path: trl-lib/Capybara
  max_length: 4096
train:
  epochs: 2
  global_batch_size: 64
  learning_rate: 1e-5
run:
  launcher: slurm
  nodes: 2
  zero: 2
  gpu_memory: 80GB  # so that the fit is checked before the job waits in the queue
  slurm:            # add your partition and account; any sbatch option goes here
    gpus_per_node: 4
    mem: 256G
    time: "04:00:00"
