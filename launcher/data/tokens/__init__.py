"""Conversations, through the chat template, to token ids and targets."""
