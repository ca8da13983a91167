"""A tokenizer's chat template, applied the same way on every day."""

from typing import Any

TEMPLATE_DATE = "26 Jul 2024"  # some chat templates would otherwise print today's


def user_turn(tokenizer: Any, text: str) -> str:
    """`text` as the user's message, up to where the model's answer starts."""
    options = {"add_generation_prompt": True, "enable_thinking": False, "date_string": TEMPLATE_DATE}
    return tokenizer.apply_chat_template([{"role": "user", "content": text}], tokenize=False, **options)
