"""Replace this model with yours."""

import carpool


@carpool.model
def shout(texts: list[str]) -> list[str]:
    return [text.upper() for text in texts]


handler = carpool.lambda_handler(shout)
