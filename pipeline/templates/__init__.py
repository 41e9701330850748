"""Users' Jinja templates: prompts, conditions and dated paths."""
