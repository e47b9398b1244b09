# yaml-language-server: $schema=recipe.schema.json
# Qwen3.5-9B on multi-turn chat, with LoRA, for one 24 GB card. Its vision tower stays as it is.
model: Qwen/Qwen3.5-9B
output: runs/qwen3.5-9b-chat
method: lora
tokenizer:
  chat_template_kwargs: {enable_thinking: false}
data:
  path: trl-lib/Capybara
  max_length: 2048
  eval: 0.01
train:
  epochs: 1
  global_batch_size: 16
  learning_rate: 1e-4
