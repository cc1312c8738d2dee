"""Prints the errors that Stripe's and OpenAI's SDKs raise, as JSON: refused_sdks.py URL"""

import json
import sys

import openai
import stripe

url = sys.argv[1]
stripe.enable_telemetry = False
payments = stripe.StripeClient(
    "sk_test_ann",
    # Each of these is one of Stripe's own hosts by default.
    base_addresses=dict.fromkeys(["api", "connect", "files", "meter_events"], url),
    max_network_retries=0,
)
models = openai.OpenAI(api_key="sk-ann", base_url=url, max_retries=0)

errors = {}
try:
    payments.v1.customers.create({})
except stripe.RateLimitError as error:
    errors["stripe"] = [error.error.code, error.user_message]
try:
    models.models.list()
except openai.RateLimitError as error:
    errors["openai"] = [error.code, error.body["message"]]
print(json.dumps(errors))
