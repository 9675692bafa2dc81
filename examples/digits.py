"""An image classifier, trained as it starts on the handwritten digits that come with scikit-learn."""

from typing import Annotated

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import carpool

Images = Annotated[np.ndarray, carpool.Pixels(size=8, mode="L", scale=1 / 255)]


@carpool.model(task="image-classification")
class Digits:
    """Reads one dark digit on a light ground that fills the picture's height."""

    def __init__(self) -> None:
        ink, digits = load_digits(return_X_y=True)  # 8 by 8 cells, from 0 to 16.
        self.classifier = LogisticRegression(max_iter=1000).fit(ink / 16, digits)

    def __call__(self, images: Images, *, top_k: int = 3) -> list[list[dict]]:
        if top_k < 1:
            raise carpool.BadInput("top_k must be 1 or more")
        scores = self.classifier.predict_proba(1 - images.reshape(len(images), -1))
        return [
            [{"label": str(digit), "score": row[digit]} for digit in np.argsort(-row)[:top_k]]
            for row in scores
        ]
