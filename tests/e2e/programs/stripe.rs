//! Stripe's SDK, which retries by itself, against localstripe, which ignores idempotency keys.

use weir_tests::{Call, Response, Setup, Stack, TIMEOUT, Value, eventually, json};

use super::{Application, python, response, run_client};
use crate::limits::with;

const ANN: &str = "sk_test_ann";
const BOB: &str = "sk_test_bob";

struct Payments {
    stack: Stack,
    application: Application,
}

impl Payments {
    async fn start() -> Self {
        let filter = json!({
            "tags": { "account": { "header": "authorization" } },
            "idempotency": [{
                "name": "payments", "match": { "methods": ["POST"], "path": "/v1/**" },
                "caller": ["account"], "detach": { "cluster": "weir-detached" },
            }],
        });
        let application = Application::start("stripe_server.py").await;
        Self { stack: application.behind(Setup::new(filter).postgres()).await, application }
    }

    /// One call of the SDK, with all its retries. `stripe_client.py` names the settings.
    async fn create(&self, resource: &str, params: Value, settings: Value) -> Response {
        let call = json!({
            "url": format!("http://{}", self.stack.address), "api_key": ANN,
            "timeout": TIMEOUT.as_secs(), "resource": resource, "params": params, "options": {},
        });
        let mut command = python("stripe_client.py");
        command.arg(with(call, settings).to_string());
        response(&run_client(command).await)
    }

    /// localstripe is frozen until the SDK has given up on an attempt that was forwarded to it and
    /// has sent another. So that attempt's answer is lost, however fast or slow the machine is.
    async fn create_and_lose_the_first_answer(&self, resource: &str, params: Value) -> Response {
        let forwarded =
            async || self.stack.envoy.stat("^cluster.application.upstream_rq_total$").await;
        let attempts = async || self.stack.envoy.stat("^http.ingress.downstream_rq_total$").await;
        let thaw_after_a_retry = async {
            eventually("an attempt is forwarded", async || forwarded().await > 0).await;
            let so_far = attempts().await;
            eventually("the SDK retries", async || attempts().await > so_far).await;
            self.application.process.thaw();
        };
        self.application.process.freeze();
        let create = self.create(resource, params, json!({ "timeout": 1 }));
        tokio::join!(create, thaw_after_a_retry).0
    }

    /// A call to localstripe without Envoy or the SDK.
    fn direct(&self, method: &str, resource: &str) -> Call {
        let call = self.application.direct.call(method, &format!("/v1/{resource}"));
        call.header("authorization", format!("Bearer {ANN}"))
    }

    /// The ids of all that exist, oldest first. localstripe has one store for all API keys.
    async fn ids(&self, resource: &str) -> Value {
        let list = self.direct("GET", resource).await.json();
        list["data"].as_array().unwrap().iter().map(|object| object["id"].clone()).collect()
    }
}

fn customer() -> Value {
    json!({ "email": "carol@shop.example" })
}

#[tokio::test]
async fn the_sdk_retries_after_its_timeout_and_one_customer_exists() {
    let payments = Payments::start().await;
    let created = payments.create_and_lose_the_first_answer("customers", customer()).await;
    assert_eq!(created.outcome(), "200 replayed");
    assert_eq!(created.json()["email"], customer()["email"]);
    assert_eq!(payments.ids("customers").await, json!([created.json()["id"]]));
}

#[tokio::test]
async fn the_sdk_retries_after_its_timeout_and_the_card_is_charged_once() {
    let payments = Payments::start().await;
    let card =
        json!({ "number": "4242424242424242", "exp_month": 12, "exp_year": 2099, "cvc": "123" });
    let token = payments.direct("POST", "tokens").json(json!({ "card": card })).await.json();
    let payer = payments.direct("POST", "customers").json(json!({ "source": token["id"] })).await;

    let charge = json!({ "customer": payer.json()["id"], "amount": 1200, "currency": "eur" });
    let created = payments.create_and_lose_the_first_answer("charges", charge).await;
    assert_eq!(created.outcome(), "200 replayed");
    assert_eq!(created.json()["status"], "succeeded");
    assert_eq!(payments.ids("charges").await, json!([created.json()["id"]]));
}

#[tokio::test]
async fn two_api_keys_that_send_one_idempotency_key_each_get_their_own_answer() {
    let payments = Payments::start().await;
    let create = async |api_key: &str| {
        let settings = json!({ "api_key": api_key, "options": { "idempotency_key": "k" } });
        payments.create("customers", customer(), settings).await
    };
    let (ann, bob) = (create(ANN).await, create(BOB).await);
    assert_eq!([ann.outcome(), bob.outcome()], ["200", "200"]);
    for (api_key, first) in [(ANN, &ann), (BOB, &bob)] {
        let retry = create(api_key).await;
        assert_eq!(retry.outcome(), "200 replayed");
        assert_eq!(retry.body, first.body);
    }
    assert_eq!(payments.ids("customers").await, json!([ann.json()["id"], bob.json()["id"]]));
}
