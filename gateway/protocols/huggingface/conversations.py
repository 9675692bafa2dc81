"""A conversation has two forms: the `conversational` task's object, and a chat's list of messages."""

from __future__ import annotations

from typing import Any

from carpool.handlers.errors import BadInput

from ...serving.description import ModelDescription
from .binding import declared_types


def takes_messages(model: ModelDescription) -> bool:
    return "array" in declared_types(model)


def messages_of(turns: dict[str, Any]) -> list[dict[str, str]]:
    messages = []
    for asked, answered in zip(turns["past_user_inputs"], turns["generated_responses"], strict=True):
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    return [*messages, {"role": "user", "content": turns["text"]}]


def turns_of(messages: list[dict[str, Any]]) -> dict[str, Any]:
    roles, texts = [message["role"] for message in messages], [message.get("content") for message in messages]
    if roles != ["user", "assistant"] * (len(roles) // 2) + ["user"] or set(map(type, texts)) != {str}:
        raise BadInput("this model takes only text, from user and assistant in turn, ending with user")
    return {"text": texts[-1], "past_user_inputs": texts[:-1:2], "generated_responses": texts[1::2]}
