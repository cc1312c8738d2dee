//! Protobuf's `Any`, in which Envoy carries the configuration of every extension.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

/// A message that can be packed in an [`Any`].
pub trait Message {
    /// Its full protobuf name.
    const NAME: &str;
}

/// A message of any type, with all of its fields, whether or not Weir knows them.
#[derive(Default, Serialize, Deserialize)]
pub struct Any {
    #[serde(rename = "@type", default)]
    type_url: String,
    #[serde(flatten)]
    pub fields: Value,
}

impl Any {
    pub fn pack<M: Message + Serialize>(message: M) -> Self {
        Self { type_url: type_url::<M>(), fields: to_json(&message) }
    }

    /// `None` if it holds another message.
    pub fn unpack<M: Message + DeserializeOwned>(&self) -> Option<M> {
        self.is::<M>().then(|| M::deserialize(&self.fields).ok())?
    }

    pub fn is<M: Message>(&self) -> bool {
        self.type_url.rsplit('/').next() == Some(M::NAME)
    }

    /// The message's name without its package, such as `Lua`.
    pub fn short_name(&self) -> &str {
        self.type_url.rsplit('.').next().unwrap_or_default()
    }
}

pub fn type_url<M: Message>() -> String {
    format!("type.googleapis.com/{}", M::NAME)
}

pub fn to_json(message: &impl Serialize) -> Value {
    serde_json::to_value(message).expect("Envoy's messages have only text for keys")
}

/// Envoy's `TypedExtensionConfig`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Extension {
    pub name: String,
    pub typed_config: Any,
}

impl Extension {
    pub fn new(name: &str, config: impl Message + Serialize) -> Self {
        Self { name: name.into(), typed_config: Any::pack(config) }
    }
}

/// A message whose presence is the whole setting.
#[derive(Default, Serialize)]
pub struct Empty {}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StringValue {
    pub value: String,
}

impl Message for StringValue {
    const NAME: &str = "google.protobuf.StringValue";
}
