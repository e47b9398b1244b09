"""After training: an adapter, a merged model, a GGUF file or Megatron's tokenizer files."""
