from .base import Route

ROUTES: list[Route] = []
