//! `weir render`, and the files that it wrote.

use std::process::Command;

use weir_tests::*;

use super::{items, read, weir};

const ISTIO: &str = "render istio --json -n shop -l app=shop";
const DIGEST: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

#[tokio::test]
async fn each_checked_in_file_is_what_its_first_line_writes() {
    for path in [
        "envoy/envoy.yaml",
        "istio/sidecar/envoyfilter.yaml",
        "istio/sidecar/health-check.yaml",
        "istio/gateway/envoyfilter.yaml",
        "istio/gateway/health-check.yaml",
        "istio/gateway-addresses/envoyfilter.yaml",
    ] {
        let file = read(path);
        let (first, rest) = file.split_once('\n').unwrap();
        let written = weir(first.strip_prefix("# weir ").unwrap()).await.stdout;
        assert!(written == rest.as_bytes(), "{path} is out of date; run `make rendered`");
    }
}

#[test]
fn the_kustomize_base_holds_the_service_that_the_filter_calls() {
    let mut command = Command::new(tools::tool("kustomize"));
    let output = command.arg("build").arg(tools::repository().join("istio")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let all: Vec<Value> =
        serde_saphyr::from_multiple(str::from_utf8(&output.stdout).unwrap()).unwrap();
    let find = |kind: &str| all.iter().find(|resource| resource["kind"] == kind).unwrap();

    let (service, filter) = (find("Service"), find("EnvoyFilter"));
    let [name, namespace] =
        ["name", "namespace"].map(|it| service["metadata"][it].as_str().unwrap());
    let port = &service["spec"]["ports"][0]["port"];
    let cluster = format!("outbound|{port}||{name}.{namespace}.svc.cluster.local");
    for filter in all.iter().filter(|resource| resource["kind"] == "EnvoyFilter") {
        assert!(filter.to_string().contains(&cluster), "{cluster}");
    }
    let allowed = &find("AuthorizationPolicy")["spec"]["rules"][0]["from"][0]["source"];
    assert!(items(&allowed["namespaces"]).any(|it| *it == filter["metadata"]["namespace"]));
}

async fn patches(arguments: &str) -> Value {
    let output = weir(&format!("{ISTIO} istio/sidecar/weir.json {arguments}")).await;
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["spec"]["configPatches"].take()
}

#[tokio::test]
async fn the_module_comes_from_a_url_with_its_digest_or_from_a_file() {
    let code = "/0/patch/value/typed_config/config/vm_config/code";
    let url = "https://example.com/weir.wasm";
    let remote = patches(&format!("--module {url} --sha256 sha256:{DIGEST}")).await;
    let remote = &remote.pointer(code).unwrap()["remote"];
    assert_eq!([&remote["http_uri"]["uri"], &remote["sha256"]], [url, DIGEST]);
    let local = patches("--module /etc/weir/weir.wasm").await;
    assert_eq!(local.pointer(code).unwrap()["local"]["filename"], "/etc/weir/weir.wasm");
}

#[tokio::test]
async fn an_https_server_detaches_through_its_own_routes() {
    let routes = "https.443.https.edge.istio-system";
    let all =
        patches(&format!("--module /m --gateway --port 8443 --sni shop.example --routes {routes}"))
            .await;
    let listener = &all[1]["match"]["listener"];
    assert_eq!(listener["portNumber"], 8443);
    assert_eq!(listener["filterChain"]["sni"], "shop.example");
    let manager = &all[3]["patch"]["value"]["filter_chains"][0]["filters"][0]["typed_config"];
    assert_eq!(manager["rds"]["route_config_name"], routes);
    assert_eq!(all[5]["match"]["routeConfiguration"]["name"], routes);
}

#[tokio::test]
async fn an_envoy_filter_that_would_be_unsafe_is_not_rendered() {
    for (arguments, error) in [
        ("--module https://example.com/weir.wasm", "expected --sha256"),
        ("--module oci://example.com/weir --sha256 abc", "expected 64 hex digits"),
        (&format!("--module /weir.wasm --sha256 {DIGEST}"), "does not check"),
        ("--module ftp://example.com/weir.wasm", "expected oci://"),
        ("--module /m --gateway", "--port"),
        ("--module /m --before-authn", "expected only limits"),
    ] {
        let output = weir(&format!("{ISTIO} istio/sidecar/weir.json {arguments}")).await;
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(error), "{arguments}: {said}");
    }
}

#[tokio::test]
async fn an_https_gateway_never_gets_routes_that_are_not_its_own() {
    let gateway = format!("{ISTIO} istio/sidecar/weir.json --module /m --gateway");
    for (arguments, error) in [
        ("--port 8443", "expected --routes"),
        ("--port 9 --sni a", "expected --routes"),
        ("--port 8443 --routes https.443.a", "expected --sni"),
    ] {
        let said = weir(&format!("{gateway} {arguments}")).await.stderr;
        assert!(String::from_utf8_lossy(&said).contains(error), "{arguments}");
    }
    let for_all_hosts =
        patches("--module /m --gateway --port 8443 --sni * --routes https.443.a").await;
    assert_eq!(for_all_hosts[1]["match"]["listener"]["filterChain"].get("sni"), None);
}

#[tokio::test]
async fn an_mqtt_filter_goes_before_the_tcp_proxy_of_its_port() {
    let output = weir(&format!("{ISTIO} envoy/mqtt.json --module /m --port 1883")).await;
    let patch =
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["spec"]["configPatches"][1].take();
    let chain =
        json!({ "destinationPort": 1883, "filter": { "name": "envoy.filters.network.tcp_proxy" } });
    assert_eq!(
        (&patch["applyTo"], &patch["match"]["listener"]),
        (&json!("NETWORK_FILTER"), &json!({ "filterChain": chain }))
    );
    assert!(!weir(&format!("{ISTIO} envoy/mqtt.json --module /m")).await.status.success());
}

#[tokio::test]
async fn a_jwt_tag_is_rendered_only_with_a_filter_that_verifies_it() {
    let refused = weir("render envoy istio/gateway/weir.json").await;
    assert!(
        !refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains("--jwks")
    );

    let (app, directory, listen, admin) =
        (App::start().await, tempfile::TempDir::new().unwrap(), free_address(), free_address());
    let limit = json!({ "name": "user", "per": ["user"], "window": { "max": 1, "period": "1h" } });
    let filter =
        json!({ "namespace": "shop", "tags": { "user": { "jwt": "sub" } }, "limits": [limit] });
    for (name, json) in [("weir.json", filter), ("keys.json", jwt::keys())] {
        std::fs::write(directory.path().join(name), json.to_string()).unwrap();
    }
    let flags = format!(
        "--listen {listen} --admin {admin} --application {} --jwks keys.json --issuer {}",
        app.address,
        jwt::ISSUER
    );
    let mut render = tools::weir();
    render
        .args(["render", "envoy", "weir.json", "--json", "--module"])
        .arg(tools::module())
        .args(flags.split(' '));
    let envoy =
        Envoy::start(Bootstrap::from_output(render.current_dir(&directory), listen, admin)).await;
    let from = async |user: &str| envoy.client.get("/").jwt(json!({ "sub": user })).await.status;
    assert_eq!([from("ann").await, from("ann").await, from("bob").await], [200, 429, 200]);
    assert_eq!(envoy.client.get("/").header("authorization", "Bearer forged").await.status, 401);
}

#[tokio::test]
async fn an_http2_client_is_served_by_an_application_that_speaks_only_http1() {
    let listener = tokio::net::TcpListener::bind(free_address()).await.unwrap();
    let stack = Setup::new(json!({})).before(listener.local_addr().unwrap()).start().await;
    let application = async {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        let (mut socket, mut line) = (listener.accept().await.unwrap().0, [0; 14]);
        socket.read_exact(&mut line).await.unwrap();
        socket.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
        (line, socket)
    };
    let (response, (line, _)) = tokio::join!(stack.http2().get("/").into_future(), application);
    assert_eq!((response.status, &line), (204, b"GET / HTTP/1.1"));
}
