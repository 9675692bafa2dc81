"""The Hugging Face Inference API's path and envelope. Its replies have none."""

PATH = "/models/{name}"

INPUT_KEY = "inputs"
PARAMETERS_KEY = "parameters"
