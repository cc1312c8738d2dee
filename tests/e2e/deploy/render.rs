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
