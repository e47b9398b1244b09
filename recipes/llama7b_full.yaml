# yaml-language-server: $schema=recipe.schema.json
# Every weight of LLaMA-7B, on one 24 GB card. ZeRO-2 keeps the optimizer in host memory, which
# takes well over 100 GiB of it, and a checkpoint takes 94 GB of disk.
model: huggyllama/llama-7b
output: runs/llama7b-full
method: full
data:
  path: tatsu-lab/alpaca
train:
  epochs: 3
  global_batch_size: 128
  learning_rate: 2e-5
checkpoint:
  keep: 1
run:
  zero: 2
  offload: true
