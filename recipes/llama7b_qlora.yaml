# yaml-language-server: $schema=recipe.schema.json
# LLaMA-7B on Alpaca, with adapters on 4-bit weights, for a small card. Needs the qlora extra.
model: huggyllama/llama-7b
output: runs/llama7b-qlora
method: qlora
lora:
  rank: 16
  alpha: 32
data:
  path: tatsu-lab/alpaca
train:
  epochs: 1
  global_batch_size: 8
  learning_rate: 2e-4
run:
  zero: 2
