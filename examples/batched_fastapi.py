"""An existing FastAPI app that gains batching from one decorator. Needs the `sklearn` extra.

uvicorn --app-dir examples batched_fastapi:app
curl 127.0.0.1:8000/species -H 'content-type: application/json' -d '[5.1, 3.5, 1.4, 0.2]'
"""

from fastapi import FastAPI, HTTPException
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier

import carpool

iris = load_iris()
forest = RandomForestClassifier(random_state=0).fit(iris.data, iris.target_names[iris.target])
app = FastAPI()


@carpool.batched
def classify(flowers: list[list[float]]) -> list[str]:
    return forest.predict(flowers).tolist()


@app.post("/species")
async def species(flower: list[float]) -> str:
    try:
        return await classify.acall(flower)
    except ValueError as error:  # Raised by this flower alone, whichever others shared its batch.
        raise HTTPException(400, str(error)) from None
