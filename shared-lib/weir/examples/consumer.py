"""A Redis Streams consumer whose work lies outside Postgres, through the service's API.

It may be killed at any moment, and still charges each order once. A folder with a file for each
charge stands in for the payment provider.

    pip install redis
    redis-cli XADD orders '*' id order-1 amount 30
    BROKER_URL=redis://127.0.0.1 WEIR_URL=http://127.0.0.1:7070 python3 consumer.py CHARGES

Set WEIR_TOKEN too if the service has tokens.
"""

import json
import os
import secrets
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from streams import consume


def weir(verb: str, **body: Any) -> Any:
    """Each call is safe to send again, so this does until the service has answered."""
    request = urllib.request.Request(
        f"{os.environ['WEIR_URL']}/v1/namespaces/shop/messages/{verb}",
        data=json.dumps(body).encode(),
        headers={
            "Content-Type": "application/json",
            "Authorization": f"Bearer {os.environ.get('WEIR_TOKEN', '')}",
        },
    )
    while True:
        try:
            with urllib.request.urlopen(request, timeout=15) as response:
                return json.loads(response.read() or "null")
        except OSError as error:
            if isinstance(error, urllib.error.HTTPError) and error.code != 503:
                raise
            time.sleep(1)


def receipt(order: dict[str, str]) -> Path:
    return Path(sys.argv[1], urllib.parse.quote(order["id"], safe="") + ".txt")


def charge(order: dict[str, str]) -> None:
    print(f"{order['id']}: charging", flush=True)
    time.sleep(0.1)
    with receipt(order).open("a") as charges:
        print(order["amount"], file=charges)
    print(f"{order['id']}: charged", flush=True)
    time.sleep(0.1)


def handle(order: dict[str, str]) -> bool:
    claim = weir(
        "claim",
        consumer="invoices",
        id=order["id"],
        payload=order,
        attempt=secrets.token_hex(16),
        deadline="5s",
        on_unknown="forward",
    )
    if claim["turn"] == "first":
        # The consumer before this one died. Only the provider knows how far it had got.
        if not (claim["recovery"] and receipt(order).exists()):
            charge(order)
        weir("complete", ticket=claim["ticket"], result={"receipt": receipt(order).name})
    else:
        print(f"{order['id']}: {claim['turn']}", flush=True)
    return bool(claim["turn"] != "running")


consume(handle)
