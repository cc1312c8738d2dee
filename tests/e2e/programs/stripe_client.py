"""Creates one object with Stripe's SDK, and prints the answer as JSON: stripe_client.py CALL

CALL is JSON with `url`, `api_key`, `timeout` in seconds, `resource`, `params` and `options`.
"""

import json
import sys

import requests
import stripe

call = json.loads(sys.argv[1])
stripe.enable_telemetry = False
session = requests.Session()
session.trust_env = False
client = stripe.StripeClient(
    call["api_key"],
    # Each of these is one of Stripe's own hosts by default.
    base_addresses=dict.fromkeys(["api", "connect", "files", "meter_events"], call["url"]),
    http_client=stripe.RequestsClient(timeout=call["timeout"], session=session),
    max_network_retries=10,
)

created = getattr(client.v1, call["resource"]).create(call["params"], call["options"])
response = created.last_response
answer = {"status": response.code, "headers": dict(response.headers), "body": response.body}
print(json.dumps(answer))
