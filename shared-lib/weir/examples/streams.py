"""What the two Python consumers share: reading the Redis Stream `orders` in a consumer group."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import redis

STREAM, GROUP = "orders", "billing"
# A message that a consumer has held for this long is given to another.
ABANDONED_AFTER_MS = 2000


def consume(handle: Callable[[dict[str, str]], bool]) -> None:
    """Calls `handle` for each delivery, and acknowledges the message if it returns True."""
    broker: Any = redis.Redis.from_url(os.environ["BROKER_URL"], decode_responses=True, protocol=2)
    name = f"consumer-{os.getpid()}"
    with contextlib.suppress(redis.ResponseError):  # The group exists.
        broker.xgroup_create(STREAM, GROUP, id="0", mkstream=True)

    while True:
        entries = broker.xautoclaim(STREAM, GROUP, name, ABANDONED_AFTER_MS, count=1)[1]
        if not entries:
            streams = broker.xreadgroup(GROUP, name, {STREAM: ">"}, count=1, block=200)
            entries = streams[0][1] if streams else []
        for entry_id, fields in entries:
            if handle(fields):
                broker.xack(STREAM, GROUP, entry_id)
