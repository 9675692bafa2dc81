import carpool


class Shout:
    def __init__(self, ending: str = ""):
        self.ending = ending

    def __call__(self, texts: list[str]) -> list[str]:
        return [text.upper() + self.ending for text in texts]


def spell(texts: list[str]):
    for place in range(max(map(len, texts))):
        yield [text[place] if place < len(text) else carpool.DONE for text in texts]


def embed(texts: list[str]) -> list[list[float]]:
    return [[len(text), 1.0] for text in texts]
