"""A model server as many teams have one: right, and slow for each call. It knows nothing of Carpool."""

from fastapi import FastAPI
from pydantic import BaseModel
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier

iris = load_iris()
forest = RandomForestClassifier(random_state=0).fit(iris.data, iris.target_names[iris.target])
app = FastAPI()


class Flowers(BaseModel):
    rows: list[tuple[float, float, float, float]]


@app.post("/predict")
def predict(flowers: Flowers) -> dict[str, list[str]]:
    return {"species": forest.predict(flowers.rows).tolist()}


@app.get("/health")
async def health() -> str:
    return "ok"
