"""From a row to token ids: templates, turns, the chat template and the tokenizer."""
