# yaml-language-server: $schema=recipe.schema.json
# Qwen3-8B on multi-turn chat, through its own template, with LoRA, for one 24 GB card.
model: Qwen/Qwen3-8B
output: runs/qwen3-8b-chat
method: lora
data:
  path: trl-lib/Capybara
  max_length: 4096
  eval: 0.01
train:
  epochs: 1
  global_batch_size: 16
  learning_rate: 1e-4
