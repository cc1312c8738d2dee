"""A FastAPI shop with cookie log-in: shop.py HOST PORT"""

import secrets
import sys
from collections import Counter
from typing import Annotated

import uvicorn
from fastapi import Cookie, Depends, FastAPI, HTTPException, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.middleware.gzip import GZipMiddleware
from pydantic import BaseModel

app = FastAPI()
app.add_middleware(GZipMiddleware)
app.add_middleware(
    CORSMiddleware,
    allow_origins=["https://shop.example"],
    allow_methods=["*"],
    allow_credentials=True,
)

users_by_session: dict[str, str] = {}
runs: Counter[str] = Counter()


async def logged_in_user(session: Annotated[str, Cookie()] = ""):
    if session not in users_by_session:
        raise HTTPException(401)
    return users_by_session[session]


User = Annotated[str, Depends(logged_in_user)]


class Order(BaseModel):
    item: int
    note: str = ""


@app.post("/login/{user}")
async def log_in(user: str, response: Response):
    session = secrets.token_urlsafe()
    users_by_session[session] = user
    response.set_cookie("session", session, httponly=True)


@app.post("/visits")
async def count_visit(response: Response):
    response.set_cookie("analytics", secrets.token_urlsafe())


# FastAPI itself redirects /orders here.
@app.post("/orders/", status_code=201)
async def place_order(order: Order, user: User):
    runs["orders"] += 1
    return {"number": runs["orders"], "user": user, **order.model_dump()}


# As in many applications, no header says that this answer depends on the cookie.
@app.get("/carts/{cart}")
async def show_cart(cart: int, user: User):
    runs["carts"] += 1
    return {"cart": cart, "user": user}


# It ignores If-None-Match, so any 304 is Weir's.
@app.get("/items/{item}")
async def show_item(item: int, response: Response):
    runs["items"] += 1
    response.headers["Cache-Control"] = "public, max-age=600"
    response.headers["ETag"] = f'"item-{item}"'
    return {"item": item}


@app.get("/runs/{handler}")
async def count_runs(handler: str):
    return runs[handler]


if __name__ == "__main__":
    uvicorn.run(app, host=sys.argv[1], port=int(sys.argv[2]))
