//! A certificate authority, and a server's certificate for this test's loopback address.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use tempfile::TempDir;
use weir_tests::{free_address, tools::tool};

pub struct Certificates(TempDir);

impl Certificates {
    pub fn new() -> Self {
        Self::for_name(&format!("IP:{}", free_address().ip()))
    }

    pub fn for_name(name: &str) -> Self {
        let directory = TempDir::new().unwrap();
        let issue = |file: &str, more: &str| {
            let words = format!(
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN={file} \
                 -keyout {file}.key -out {file}.crt {more}"
            );
            let mut openssl = Command::new(tool("openssl"));
            let made = openssl.args(words.split_whitespace()).current_dir(&directory).output();
            assert!(made.as_ref().is_ok_and(|made| made.status.success()), "{made:?}");
        };
        issue("ca", "");
        let leaf = format!("-addext subjectAltName={name} -addext basicConstraints=CA:FALSE");
        issue("server", &format!("-CA ca.crt -CAkey ca.key {leaf}"));
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
        Self(directory)
    }

    /// Of `ca.crt`, `server.crt` or `server.key`.
    pub fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }
}
