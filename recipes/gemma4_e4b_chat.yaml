# yaml-language-server: $schema=recipe.schema.json
# Gemma 4 E4B on multi-turn chat, with LoRA, for one 24 GB card. Its towers stay as they are.
model: google/gemma-4-E4B-it
output: runs/gemma4-e4b-chat
method: lora
data:
  path: trl-lib/Capybara
  max_length: 2048
  eval: 0.01
train:
  epochs: 1
  global_batch_size: 16
  learning_rate: 1e-4
