//! Mutual TLS with Envoy, through the `openssl` program.

use std::{net::SocketAddr, path::Path, process::Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::tools::tool;

/// A server's certificate, and a self-signed one for each client.
pub struct Certificates(TempDir);

/// The URI SAN of a client's certificate.
pub fn peer(client: &str) -> String {
    format!("spiffe://cluster.local/ns/shop/sa/{client}")
}

fn openssl(directory: &Path, words: &str) -> Command {
    let mut command = Command::new(tool("openssl"));
    command.args(words.split(' ')).current_dir(directory).kill_on_drop(true);
    command
}

impl Certificates {
    pub async fn new(clients: &[&str]) -> Self {
        let (directory, mut trusted) = (TempDir::new().unwrap(), Vec::new());
        for name in clients.iter().chain(&["server"]) {
            let words = format!(
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
                 -keyout {name}.key -out {name}.pem -addext subjectAltName=URI:{}",
                peer(name)
            );
            assert!(openssl(directory.path(), &words).output().await.unwrap().status.success());
            trusted.extend(std::fs::read(directory.path().join(format!("{name}.pem"))).unwrap());
        }
        std::fs::write(directory.path().join("trusted.pem"), trusted).unwrap();
        Self(directory)
    }

    /// A filter chain's `transport_socket`.
    pub fn socket(&self) -> Value {
        let file = |name: &str| json!({ "filename": self.0.path().join(name) });
        json!({
            "name": "tls",
            "typed_config": {
                "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext",
                "require_client_certificate": true,
                "common_tls_context": {
                    "tls_certificates": [{ "certificate_chain": file("server.pem"), "private_key": file("server.key") }],
                    "validation_context": { "trusted_ca": file("trusted.pem") },
                },
            },
        })
    }

    /// Sends an empty POST with these header lines, and gives the whole response.
    pub async fn post(&self, address: SocketAddr, client: &str, headers: &[&str]) -> String {
        let lines = ["POST / HTTP/1.1", "host: shop", "connection: close", "content-length: 0"];
        let request = [&lines, headers, &["", ""]].concat().join("\r\n");
        String::from_utf8(self.send(address, client, request.as_bytes()).await).unwrap()
    }

    /// Gives all that the server sends before it closes the connection.
    pub async fn send(&self, address: SocketAddr, client: &str, bytes: &[u8]) -> Vec<u8> {
        let request = self.0.path().join("request");
        std::fs::write(&request, bytes).unwrap();
        let words =
            format!("s_client -quiet -cert {client}.pem -key {client}.key -connect {address}");
        let mut command = openssl(self.0.path(), &words);
        command.stdin(std::fs::File::open(request).unwrap());
        let child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        child.wait_with_output().await.unwrap().stdout
    }
}
