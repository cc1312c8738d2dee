"""A Redis Streams consumer whose work is in Postgres, through the function `weir.claim_message`.

The claim commits with the work, or neither does. So any number of these may run, and be killed at
any moment, and each order is charged once.

    pip install redis 'psycopg[binary]'
    export WEIR_POSTGRES=postgres://weir@127.0.0.1/shop
    weir migrate
    psql "$WEIR_POSTGRES" -c 'create table charges (id text, amount text)'
    redis-cli XADD orders '*' id order-1 amount 30
    BROKER_URL=redis://127.0.0.1 python3 exactly_once.py
"""

import os
import time

import psycopg
from psycopg.types.json import Jsonb
from streams import consume

database = psycopg.connect(os.environ["WEIR_POSTGRES"], autocommit=True)


def handle(order: dict[str, str]) -> bool:
    with database.transaction():
        claim = "select weir.claim_message('shop', 'accounts', %s, %s)"
        [(turn,)] = database.execute(claim, (order["id"], Jsonb(order)))
        if turn == "first":
            database.execute("insert into charges values (%s, %s)", (order["id"], order["amount"]))
            print(f"{order['id']}: charging", flush=True)
            time.sleep(0.1)
    print(f"{order['id']}: {'charged' if turn == 'first' else turn}", flush=True)
    # Stands for the time between the commit and the acknowledgement.
    time.sleep(0.1)
    return True


consume(handle)
