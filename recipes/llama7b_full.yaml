# yaml-language-server: $schema=recipe.schema.json
# Every weight of LLaMA-7B, on one 24 GB card, with the optimizer in host memory. With 8-bit moments
# that takes 56 GiB, and a checkpoint 38 GiB of disk. From 93 GiB on, exact AdamW is used instead.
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
