"""A consumer in another language, through the service's JSON API.

With WEIR_URL set, and WEIR_TOKEN if the service has tokens: python3 consumer.py
"""

import json
import os
import urllib.request
from typing import Any


def weir(verb: str, **body: Any) -> Any:
    request = urllib.request.Request(
        f"{os.environ['WEIR_URL']}/v1/namespaces/shop/messages/{verb}",
        data=json.dumps(body).encode(),
        headers={
            "Content-Type": "application/json",
            "Authorization": f"Bearer {os.environ.get('WEIR_TOKEN', '')}",
        },
    )
    with urllib.request.urlopen(request, timeout=15) as response:
        return json.loads(response.read() or "null")


# A broker delivers at least once.
for order, amount in [("order-1", 30), ("order-2", 45), ("order-1", 30)]:
    claim = weir("claim", consumer="invoices", id=order, payload={"amount": amount})
    if claim["turn"] == "first":
        print(f"{order}: charged")
        weir("complete", ticket=claim["ticket"], result={"receipt": order})
    else:
        print(f"{order}: {claim['turn']}")
