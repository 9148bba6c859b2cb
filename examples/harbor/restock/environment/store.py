"""A store whose stock is in its memory alone, so that only a request can change it."""

from collections.abc import Iterable
from wsgiref.simple_server import make_server
from wsgiref.types import StartResponse, WSGIEnvironment

stock = {"bolt": 4, "gear": 0, "nut": 7}


def answer(request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
    if request["PATH_INFO"] == "/order" and request["QUERY_STRING"] in stock:
        stock[request["QUERY_STRING"]] += 10
    respond("200 OK", [])
    return [f"{item} {count}\n".encode() for item, count in stock.items()]


make_server("", 80, answer).serve_forever()
