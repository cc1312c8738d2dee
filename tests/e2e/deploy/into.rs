//! `weir render envoy --into`, and `weir apply`, on a user's own Envoy configuration.

use std::{fs, net::SocketAddr, path::PathBuf, process::Output};

use tempfile::TempDir;
use weir_tests::{
    mqtt::{Device, Mosquitto},
    *,
};

use super::{doctor::faults, read, weir};
use crate::{in_turn, limits::with, statuses};

const ORIGIN: &str = "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%";

fn policy(max: u32) -> Value {
    json!({
        "namespace": "shop",
        "service": { "cluster": "weir", "timeout": "10s" },
        "tags": { "user": { "jwt": "sub" } },
        "limits": [{ "name": "user", "match": { "path": "/orders/limited" }, "per": ["user"], "window": { "max": max, "period": "1h" } }],
        "idempotency": [{
            "name": "orders", "match": { "path": "/orders/**" }, "caller": ["user"], "max_body": "2MB",
            "detach": { "cluster": "weir-detached" },
        }],
    })
}

/// own-envoy.yaml, with all that it leads to.
struct Site {
    yaml: String,
    addresses: [SocketAddr; 4],
    app: App,
    service: Service,
    certificates: tls::Certificates,
    directory: TempDir,
    _rest: (Redis, Postgres, Mosquitto),
}

impl Site {
    async fn start() -> Self {
        let (redis, postgres, broker) =
            (Redis::start().await, Postgres::start().await, Mosquitto::start().await);
        let service =
            Service::start(&["--redis", &redis.url(), "--postgres", &postgres.url()]).await;
        let (app, certificates) = (App::start().await, tls::Certificates::new(&["cart"]).await);
        let (addresses, mut yaml) =
            ([(); 4].map(|()| free_address()), read("tests/e2e/deploy/own-envoy.yaml"));
        let words = ["ADMIN", "PUBLIC", "PARTNERS", "DEVICES", "SHOP", "BROKER"];
        for (word, address) in
            words.iter().zip(addresses.iter().chain([&app.address, &broker.address]))
        {
            yaml = yaml.replace(
                word,
                &json!({ "address": address.ip(), "port_value": address.port() }).to_string(),
            );
        }
        yaml = yaml.replace("TLS", &certificates.socket().to_string());
        yaml = yaml.replace("KEYS", &json!(jwt::keys().to_string()).to_string());
        Self {
            yaml,
            addresses,
            app,
            service,
            certificates,
            directory: TempDir::new().unwrap(),
            _rest: (redis, postgres, broker),
        }
    }

    fn write(&self, name: &str, text: impl ToString) -> PathBuf {
        let path = self.directory.path().join(name);
        fs::write(&path, text.to_string()).unwrap();
        path
    }

    async fn render(&self, policy: &Value, yaml: &str, flags: &str) -> Output {
        let (policy, own) = (self.write("weir.json", policy), self.write("own.yaml", yaml));
        let (module, service) = (tools::module(), self.service.address);
        weir(&format!(
            "render envoy {} --into {} --module {} --service {service} {flags}",
            policy.display(),
            own.display(),
            module.display()
        ))
        .await
    }

    async fn run(&self, rendered: &Output) -> Envoy {
        assert!(rendered.status.success(), "{}", String::from_utf8_lossy(&rendered.stderr));
        let json = serde_saphyr::from_slice(&rendered.stdout).unwrap();
        let [admin, listen, ..] = self.addresses;
        Envoy::start(Bootstrap {
            json,
            listen,
            admin,
            workers: 1,
            environment: Vec::new(),
            with_drain: false,
        })
        .await
    }

    /// A keyed order over TLS. Gives what the application got.
    async fn order_as_partner(&self, key: &str) -> Received {
        let token = jwt::token(json!({ "sub": "ann" }));
        let request = format!(
            "POST /orders HTTP/1.1\r\nhost: shop\r\nconnection: close\r\ncontent-length: 0\r\nx-origin: forged\r\n\
             authorization: Bearer {token}\r\nidempotency-key: {key}\r\n\r\n"
        );
        assert!(
            self.certificates
                .send(self.addresses[2], "cart", request.as_bytes())
                .await
                .starts_with(b"HTTP/1.1 201")
        );
        self.app.received().pop().unwrap()
    }
}

async fn detached(envoy: &Envoy) -> u64 {
    envoy.stat("^http.weir_detached.downstream_rq_total$").await
}

#[tokio::test]
async fn every_listener_is_guarded_through_its_own_routes_and_policy_changes_with_no_restart() {
    let site = Site::start().await;
    let for_devices = |max| {
        crate::mqtt::filter(
            json!({ "namespace": "shop", "service": policy(1)["service"], "limits": [crate::mqtt::hourly(max)] }),
        )
    };
    let flags = format!(
        "--mqtt {} --ecds {}",
        site.write("mqtt.json", for_devices(1)).display(),
        site.directory.path().display()
    );
    let rendered = site.render(&policy(2), &site.yaml, &flags).await;
    let envoy = site.run(&rendered).await;
    let text = str::from_utf8(&rendered.stdout).unwrap();
    assert_eq!(str::from_utf8(&site.render(&policy(2), text, &flags).await.stdout).unwrap(), text);
    assert_eq!(faults(&format!("--envoy {}", envoy.admin.address)).await, [""; 0]);

    for client in [envoy.client.clone(), envoy.client.http2()] {
        let (key, user) = (site.app.runs().to_string(), json!({ "sub": "ann" }));
        let order = || client.post("/orders").jwt(user.clone()).key(&key).body(vec![7; 1_900_000]);
        assert_eq!([order().await.outcome(), order().await.outcome()], ["201", "201 replayed"]);
    }
    let first = &site.app.received()[0];
    assert_eq!(
        (&*first.path, first.header("x-zip"), first.header("x-beta")),
        ("/public/orders", Some("007"), Some("on"))
    );
    assert_eq!(first.header("x-version"), Some("1.10"));
    assert_eq!(site.order_as_partner("partner").await.path, "/partners/orders");
    assert_eq!(detached(&envoy).await, 3);

    let limited = || envoy.client.get("/orders/limited").jwt(json!({ "sub": "bob" }));
    let publish =
        async || Device::connect(site.addresses[3], 5, "d1").await.publish_many(1, "t").await;
    assert_eq!(statuses(&in_turn(3, limited).await), [200, 200, 429]);
    // The broker's 0x10 says that nobody has subscribed.
    assert_eq!([publish().await, publish().await], [[0x10], [0x97]]);

    let config = site.write("envoy.yaml", text);
    let apply = async |policy: Value| {
        weir(&format!(
            "apply {} --to {}",
            site.write("new.json", policy).display(),
            config.display()
        ))
        .await
    };
    for (wrong, reason) in [
        (json!({ "limits": 1 }), "limits"),
        (json!({ "grpc_replay": true }), "no route has the path"),
        (
            json!({ "idempotency": [with(policy(9)["idempotency"][0].take(), json!({ "detach": { "cluster": "weir-detached", "timeout": "1h" } }))] }),
            "longer `detach.timeout`",
        ),
        (json!({ "service": { "cluster": "weir", "token_env": "OTHER" } }), "no token"),
        (json!({ "service": { "cluster": "other" } }), "unknown to Envoy"),
        (json!({ "idempotency": [{ "name": "all", "caller": ["user"] }] }), "is mirrored"),
    ] {
        let refused = apply(with(policy(9), wrong)).await;
        assert!(
            !refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains(reason),
            "{refused:?}"
        );
    }
    assert_eq!(limited().await.status, 429);
    for policy in [policy(3), for_devices(2)] {
        assert!(apply(policy).await.status.success());
    }
    eventually("the new limit holds", async || limited().await.status == 200).await;
    eventually("the devices' too", async || publish().await == [0x10]).await;
    assert_eq!(limited().await.status, 429);
    assert_eq!(site.order_as_partner("again").await.path, "/partners/orders");
}

#[tokio::test]
async fn a_route_that_reads_the_tls_connection_never_leaves_a_clients_value() {
    let site = Site::start().await;
    let envoy = site
        .run(
            &site
                .render(&policy(2), &site.yaml.replace(ORIGIN, "%DOWNSTREAM_TLS_VERSION%"), "")
                .await,
        )
        .await;
    assert!(site.order_as_partner("k").await.header("x-origin").unwrap().starts_with("TLSv1"));
    assert_eq!(detached(&envoy).await, 0);
    assert_eq!(faults(&format!("--envoy {}", envoy.admin.address)).await, ["warning detach"]);
}

#[tokio::test]
async fn nor_does_a_clusters_filter_that_reads_it() {
    let site = Site::start().await;
    let header = json!({ "header": { "key": "x-origin", "value": "%DOWNSTREAM_TLS_VERSION%" }, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD" });
    let options = json!({ "envoy.extensions.upstreams.http.v3.HttpProtocolOptions": {
        "@type": "type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions",
        "explicit_http_config": { "http_protocol_options": {} },
        "http_filters": [
            http_filter("header_mutation.v3.HeaderMutation", json!({ "mutations": { "request_mutations": [{ "append": header }] } })),
            http_filter("upstream_codec.v3.UpstreamCodec", json!({})),
        ],
    } });
    let cluster =
        format!("- name: shop\n      typed_extension_protocol_options: {options}\n      load");
    let envoy = site
        .run(
            &site
                .render(&policy(2), &site.yaml.replace("- name: shop\n      load", &cluster), "")
                .await,
        )
        .await;
    assert!(site.order_as_partner("k").await.header("x-origin").unwrap().starts_with("TLSv1"));
    assert_eq!(detached(&envoy).await, 0);
}

#[tokio::test]
async fn rendering_again_takes_new_keys_and_leaves_a_running_envoys_files_alone() {
    let directory = TempDir::new().unwrap();
    let path = |name: &str| directory.path().join(name).display().to_string();
    fs::write(path("weir.json"), policy(2).to_string()).unwrap();
    fs::write(path("keys.json"), jwt::keys().to_string()).unwrap();
    let render = async |flags: &str| {
        let words = format!(
            "render envoy {} --jwks {} --ecds {} {flags}",
            path("weir.json"),
            path("keys.json"),
            path("filters")
        );
        String::from_utf8(weir(&words).await.stdout).unwrap()
    };
    fs::write(path("envoy.yaml"), render("--issuer retired").await).unwrap();
    let second = render(&format!("--issuer current --into {}", path("envoy.yaml"))).await;
    assert!(second.contains("current") && !second.contains("retired"), "{second}");
    assert_eq!(fs::read_dir(path("filters")).unwrap().count(), 2);
}

#[tokio::test]
async fn all_else_stays_as_it_was() {
    let site = Site::start().await;
    let only_limits = json!({ "namespace": "shop", "limits": [{ "name": "all", "window": { "max": 1, "period": "1s" } }] });
    let yaml = site.yaml.replace("stream_idle_timeout: 0s", "stream_idle_timeout: 9s");
    let mut rendered: Value = serde_json::from_slice(
        &site.render(&only_limits, &yaml, "--json --listener public").await.stdout,
    )
    .unwrap();
    let filters = rendered.pointer_mut(
        "/static_resources/listeners/0/filter_chains/0/filters/0/typed_config/http_filters",
    );
    assert_eq!(filters.unwrap().as_array_mut().unwrap().remove(1)["name"], "weir");
    let respelled = yaml
        .replace("1.10 ", "'1.10' ")
        .replace("socketAddress", "socket_address")
        .replace("typedConfig", "typed_config");
    let respelled = respelled.replace("filterChains:\n       ", "filter_chains:\n      -");
    assert_eq!(rendered, serde_saphyr::from_str::<Value>(&respelled).unwrap());
}

#[tokio::test]
async fn what_cannot_be_made_safe_is_refused_with_the_reason() {
    let site = Site::start().await;
    let first_route = "cluster: shop, prefix_rewrite: /public/orders";
    for (old, new, flags, reason) in [
        (ORIGIN, "%FILTER_STATE(user:PLAIN)%", "", "x-origin from %FILTER_STATE"),
        (first_route, "cluster: shop, requestMirrorPolicies: { cluster: shop }", "", "is mirrored"),
        (first_route, "cluster: shop, internal_redirect_policy: {}", "", "internal redirect"),
        ("prefix: /orders }", "path_separated_prefix: /order }", "", "is mirrored"),
        (
            "prefix: /orders }",
            "prefix: /orders, headers: [{ name: authorization }] }",
            "",
            "routes go by `authorization`",
        ),
        (
            "- name: shop\n      load",
            "- name: shop\n      type: ORIGINAL_DST\n      load",
            "",
            "client's own connection",
        ),
        (first_route, "cluster: weir", "", "give the service's another name"),
        ("jwt_authn.v3.JwtAuthentication", "cors.v3.Cors", "", "nothing verifies a token"),
        (
            "local_jwks",
            "payload_in_metadata: other, local_jwks",
            "",
            "payload_in_metadata: payload",
        ),
        ("- name: broker", "- name: weir-detached", "", "another name"),
        ("admin:", "dynamic_resources: { lds_config: { ads: {} } }\nadmin:", "", "LDS"),
        ("admin:", "admin: [", "", "neither YAML nor JSON"),
        ("", "", "--listener private", "only public"),
        ("", "", "--listener devices", "no listener to guard"),
    ] {
        let output = site.render(&policy(2), &site.yaml.replacen(old, new, 1), flags).await;
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && output.stdout.is_empty() && said.contains(reason),
            "{new}: {said}"
        );
    }
}

#[tokio::test]
async fn the_detach_listener_shares_a_listeners_rds() {
    let site = Site::start().await;
    let mut own: Value = serde_saphyr::from_str(&site.yaml.replace("1.10 ", "'1.10' ")).unwrap();
    let manager = own
        .pointer_mut("/static_resources/listeners/0/filter_chains/0/filters/0/typed_config")
        .unwrap();
    let mut routes = manager.as_object_mut().unwrap().remove("route_config").unwrap();
    (routes["@type"], routes["name"]) =
        ("type.googleapis.com/envoy.config.route.v3.RouteConfiguration".into(), "shop".into());
    let path = site.write("routes.json", json!({ "resources": [routes] }));
    manager["rds"] = json!({ "route_config_name": "shop", "config_source": { "path_config_source": { "path": path } } });
    let envoy =
        site.run(&site.render(&policy(2), &own.to_string(), "--listener public").await).await;
    assert_eq!(
        envoy.client.post("/orders").jwt(json!({ "sub": "ann" })).key("k").await.status,
        201
    );
    assert_eq!((&*site.app.received()[0].path, detached(&envoy).await), ("/public/orders", 1));
}
