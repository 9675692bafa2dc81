from fastapi import APIRouter

from .service import Service


def router(service: Service) -> APIRouter:
    return APIRouter()
