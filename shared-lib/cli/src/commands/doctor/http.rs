//! Reads JSON over plain HTTP.

use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde::de::DeserializeOwned;

pub async fn get<T: DeserializeOwned>(url: &str, timeout: Duration) -> Result<T> {
    let read = async {
        let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
        let response = client.get(url.parse()?).await?;
        let (status, body) = (response.status(), response.into_body().collect().await?.to_bytes());
        serde_json::from_slice(&body).with_context(|| format!("it answered {status}"))
    };
    tokio::time::timeout(timeout, read).await?
}
