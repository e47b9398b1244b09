"""Supervised fine-tuning: preflight, data, plan, dispatch, train, export."""
