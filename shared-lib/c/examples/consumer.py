"""A consumer that calls libweir.so through ctypes, with no service.

WEIR_POSTGRES=postgres://weir@127.0.0.1/shop python3 consumer.py dist/libweir.so
"""

import ctypes as c
import os
import sys
from typing import Any

FIRST, DUPLICATE = 1, 2


class Error(c.Structure):
    _fields_ = (("kind", c.c_int), ("is_transient", c.c_bool), ("message", c.c_char_p))


class Options(c.Structure):
    _fields_ = (
        ("namespace_name", c.c_char_p),
        ("postgres_url", c.c_char_p),
        ("redis_url", c.c_char_p),
        ("answer_keys", c.c_char_p),
    )


class Message(c.Structure):
    _fields_ = (
        ("consumer", c.c_char_p),
        ("id", c.c_char_p),
        ("payload", c.c_char_p),
        ("payload_size", c.c_size_t),
        ("attempt", c.c_char_p),
        ("deadline_ms", c.c_uint64),
        ("ttl_ms", c.c_uint64),
        ("recover", c.c_bool),
    )


class Claim(c.Structure):
    _fields_ = (
        ("turn", c.c_int),
        ("ticket", c.c_char_p),
        ("is_recovery", c.c_bool),
        ("result", c.c_void_p),
        ("result_size", c.c_size_t),
        ("retry_after_ms", c.c_uint64),
        ("key", c.c_char_p),
    )


library = c.CDLL(sys.argv[1])


def call(name: str, *arguments: Any) -> None:
    function = getattr(library, name)
    function.restype = c.POINTER(Error)
    if error := function(*arguments):
        message = error.contents.message.decode()
        library.weir_error_free(error)
        raise RuntimeError(message)


weir = c.c_void_p()
call("weir_open", c.byref(Options(b"shop", os.environb[b"WEIR_POSTGRES"])), c.byref(weir))

# A broker delivers at least once.
for number, amount in [(1, b"30"), (2, b"45"), (1, b"30")]:
    order, claim = f"order-{number}", Claim()
    message = Message(b"payments", order.encode(), amount, len(amount))
    call("weir_claim", weir, c.byref(message), c.byref(claim))
    if claim.turn == FIRST:
        print(f"{order}: charged")
        receipt = b"receipt-%d" % number
        call("weir_complete", weir, claim.ticket, receipt, c.c_size_t(len(receipt)))
    elif claim.turn == DUPLICATE:
        print(f"{order}: duplicate of {c.string_at(claim.result, claim.result_size).decode()}")
    else:
        print(f"{order}: turn {claim.turn}, which weir.h explains")
    library.weir_claim_free(c.byref(claim))
library.weir_close(weir)
