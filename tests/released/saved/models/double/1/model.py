import carpool


@carpool.model
class Double:
    def __init__(self, offset: int = 0):
        self.offset = offset

    def __call__(self, numbers: list[int]) -> list[int]:
        return [2 * number + self.offset for number in numbers]
