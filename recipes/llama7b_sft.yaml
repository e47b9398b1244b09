# yaml-language-server: $schema=recipe.schema.json
# LLaMA-7B on Alpaca, with LoRA and ZeRO-2, for one 24 GB card.
# See the fit without a GPU: launch plan recipes/llama7b_sft.yaml run.gpu_memory=24GB
model: huggyllama/llama-7b
output: runs/llama7b-sft
method: lora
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
