//! A JSON deserializer that is small in Wasm, and that knows the path to an error.
//!
//! `serde_json` under `serde_path_to_error` is compiled again for every type that it reads. Here
//! each type gets only a few calls into shared code, and `serde_json` still parses the scalars and
//! words the syntax errors. A test checks that both give the same values and the same errors.

use serde::{
    Deserialize, Deserializer,
    de::{
        DeserializeSeed, EnumAccess, Error as _, Expected, MapAccess, SeqAccess, Unexpected,
        VariantAccess, Visitor, value::StrDeserializer,
    },
    forward_to_deserialize_any,
};
use serde_json::{Error, Result, Value, value::RawValue};

use super::ConfigError;

/// The nesting that `serde_json` allows.
const MAX_DEPTH: usize = 127;

pub(super) fn read<'j, T: Deserialize<'j>>(json: &'j [u8]) -> std::result::Result<T, ConfigError> {
    let mut reader = Reader { json, at: 0, depth: 0, path: Vec::new() };
    let read = T::deserialize(&mut reader).and_then(|value| reader.end().map(|()| value));
    read.map_err(|error| config_error(&reader.path.concat(), &error))
}

fn config_error(path: &str, error: &Error) -> ConfigError {
    let path = path.trim_prefix('.');
    let is_top = matches!(path, "." | "?") || path.is_empty();
    ConfigError { path: if is_top { "top level" } else { path }.into(), message: error.to_string() }
}

struct Reader<'j> {
    json: &'j [u8],
    at: usize,
    depth: usize,
    /// Steps such as `.limits` and `[0]`. A step is popped only on success.
    path: Vec<String>,
}

// Never inlined, or each type would get a copy again.
impl Reader<'_> {
    /// Skips white space.
    #[inline(never)]
    fn peek(&mut self) -> Option<u8> {
        while let Some(b' ' | b'\n' | b'\r' | b'\t') = self.json.get(self.at) {
            self.at += 1;
        }
        self.json.get(self.at).copied()
    }

    #[inline(never)]
    fn eat(&mut self, token: u8) -> bool {
        let found = self.peek() == Some(token);
        self.at += usize::from(found);
        found
    }

    #[inline(never)]
    fn require(&mut self, token: u8) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.syntax_error()) }
    }

    fn end(&mut self) -> Result<()> {
        self.peek().map_or(Ok(()), |_| Err(self.syntax_error()))
    }

    #[inline(never)]
    fn push_key(&mut self, key: &str) {
        self.path.push([".", key].concat());
    }

    #[inline(never)]
    fn pop_step(&mut self) {
        self.path.pop();
    }

    /// The next value, which is not a list or an object.
    #[inline(never)]
    fn scalar(&mut self, expected: &dyn Expected) -> Result<Value> {
        match self.peek() {
            Some(b'[') => return Err(self.locate(Error::invalid_type(Unexpected::Seq, expected))),
            Some(b'{') => return Err(self.locate(Error::invalid_type(Unexpected::Map, expected))),
            _ => {}
        }
        let rest = self.json.get(self.at..).unwrap_or_default();
        let raw = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_slice(rest));
        let text = raw.map_err(|_| self.syntax_error())?.get();
        self.at += text.len();
        serde_json::from_slice(text.as_bytes()).map_err(|_| self.syntax_error())
    }

    #[inline(never)]
    fn string(&mut self, expected: &dyn Expected) -> Result<String> {
        match self.scalar(expected)? {
            Value::String(text) => Ok(text),
            other => Err(self.wrong_type(&other, expected)),
        }
    }

    #[inline(never)]
    fn null(&mut self, expected: &dyn Expected) -> Result<()> {
        match self.scalar(expected)? {
            Value::Null => Ok(()),
            other => Err(self.wrong_type(&other, expected)),
        }
    }

    fn key(&mut self) -> Result<String> {
        if self.peek() == Some(b'"') { self.string(&"a key") } else { Err(self.syntax_error()) }
    }

    #[inline(never)]
    fn open(&mut self, bracket: u8, expected: &dyn Expected) -> Result<()> {
        if !self.eat(bracket) {
            let found = self.scalar(expected)?;
            return Err(self.wrong_type(&found, expected));
        }
        self.depth += 1;
        if self.depth > MAX_DEPTH { Err(self.syntax_error()) } else { Ok(()) }
    }

    #[inline(never)]
    fn close(&mut self, bracket: u8) -> Result<()> {
        self.depth -= 1;
        if self.eat(bracket) {
            return Ok(());
        }
        // Only a struct that is written as a list stops early.
        let has_more = self.eat_comma_in_list(bracket);
        match self.peek() {
            Some(b']') => Err(self.syntax_error()),
            None if !has_more => Err(self.syntax_error()),
            _ => Err(self.error_at_next_byte("trailing characters")),
        }
    }

    /// Locates a visitor's error where `serde_json` does: after the next bracket or list comma.
    #[inline(never)]
    fn abandon(&mut self, bracket: u8, error: Error) -> Error {
        if !self.eat(bracket) && self.eat_comma_in_list(bracket) {
            self.peek();
        }
        self.locate(error)
    }

    fn eat_comma_in_list(&mut self, bracket: u8) -> bool {
        bracket == b']' && self.eat(b',')
    }

    fn finish<T>(&mut self, bracket: u8, visited: Result<T>) -> Result<T> {
        let value = visited.map_err(|error| self.abandon(bracket, error))?;
        self.close(bracket).map(|()| value)
    }

    /// Adds the line and column, unless the error has them.
    #[inline(never)]
    fn locate(&self, error: Error) -> Error {
        if error.line() != 0 {
            return error;
        }
        let lines = self.json.get(..self.at).unwrap_or(self.json).split(|&byte| byte == b'\n');
        let (line, column) = lines.fold((0, 0), |(line, _), text| (line + 1, text.len()));
        Error::custom(format!("{error} at line {line} column {column}"))
    }

    #[inline(never)]
    fn error_at_next_byte(&mut self, message: &str) -> Error {
        self.at += 1;
        self.locate(Error::custom(message))
    }

    #[inline(never)]
    fn wrong_type(&self, found: &Value, expected: &dyn Expected) -> Error {
        let found = match found {
            Value::Null => Unexpected::Unit,
            Value::Bool(flag) => Unexpected::Bool(*flag),
            Value::Number(number) => (number.as_u64().map(Unexpected::Unsigned))
                .or(number.as_i64().map(Unexpected::Signed))
                .unwrap_or(Unexpected::Float(number.as_f64().unwrap_or_default())),
            Value::String(text) => Unexpected::Str(text),
            Value::Array(_) => Unexpected::Seq,
            Value::Object(_) => Unexpected::Map,
        };
        self.locate(Error::invalid_type(found, expected))
    }

    /// All that has been read is well-formed, so the document's first syntax error is this one.
    #[inline(never)]
    fn syntax_error(&self) -> Error {
        let found = serde_json::from_slice::<Value>(self.json).err();
        found.unwrap_or_else(|| self.locate(Error::custom("malformed JSON")))
    }

    fn visit_scalar<'j, V: Visitor<'j>>(&mut self, visitor: V) -> Result<V::Value> {
        let visited = match self.scalar(&visitor)? {
            Value::Bool(flag) => visitor.visit_bool(flag),
            Value::Number(number) => number.deserialize_any(visitor),
            Value::String(text) => visitor.visit_str(&text),
            _ => visitor.visit_unit(),
        };
        visited.map_err(|error| self.locate(error))
    }
}

/// Forwards to a method that compiles less of the visitor than `deserialize_any` does.
macro_rules! forward {
    ($($method:ident)* => $target:ident) => {$(
        fn $method<V: Visitor<'j>>(self, visitor: V) -> Result<V::Value> {
            self.$target(visitor)
        }
    )*};
}

impl<'j> Deserializer<'j> for &mut Reader<'j> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'j>>(self, visitor: V) -> Result<V::Value> {
        match self.peek() {
            Some(b'[') => self.deserialize_seq(visitor),
            Some(b'{') => self.deserialize_map(visitor),
            _ => self.visit_scalar(visitor),
        }
    }

    fn deserialize_str<V: Visitor<'j>>(self, visitor: V) -> Result<V::Value> {
        let text = self.string(&visitor)?;
        visitor.visit_str(&text).map_err(|error| self.locate(error))
    }

    fn deserialize_option<V: Visitor<'j>>(self, visitor: V) -> Result<V::Value> {
        if self.peek() != Some(b'n') {
            return visitor.visit_some(self);
        }
        self.null(&"null")?;
        visitor.visit_none()
    }

    fn deserialize_seq<V: Visitor<'j>>(self, visitor: V) -> Result<V::Value> {
        self.open(b'[', &visitor)?;
        let visited = visitor.visit_seq(Elements { reader: self, count: 0 });
        self.finish(b']', visited)
    }

    fn deserialize_map<V: Visitor<'j>>(self, visitor: V) -> Result<V::Value> {
        self.open(b'{', &visitor)?;
        let visited = visitor.visit_map(Members { reader: self, key: None });
        self.finish(b'}', visited)
    }

    fn deserialize_struct<V: Visitor<'j>>(
        self,
        _name: &str,
        _fields: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.peek() {
            Some(b'[') => self.deserialize_seq(visitor),
            _ => self.deserialize_map(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'j>>(
        self,
        _name: &str,
        _variants: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_enum(&mut Variant::open(self)?)
    }

    fn deserialize_newtype_struct<V: Visitor<'j>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    forward!(deserialize_string deserialize_identifier => deserialize_str);
    forward!(deserialize_bool deserialize_u8 deserialize_u16 deserialize_u32 => visit_scalar);
    forward_to_deserialize_any! {
        <V: Visitor<'j>>
        u64 i8 i16 i32 i64 f32 f64 char bytes byte_buf unit unit_struct tuple tuple_struct ignored_any
    }
}

struct Elements<'r, 'j> {
    reader: &'r mut Reader<'j>,
    count: usize,
}

impl Elements<'_, '_> {
    /// Says whether there is another element.
    #[inline(never)]
    fn advance(&mut self) -> Result<bool> {
        if self.reader.peek() == Some(b']') {
            return Ok(false);
        }
        if self.count > 0 {
            self.reader.require(b',')?;
        }
        if matches!(self.reader.peek(), None | Some(b']')) {
            return Err(self.reader.syntax_error());
        }
        self.reader.path.push(format!("[{}]", self.count));
        self.count += 1;
        Ok(true)
    }
}

impl<'j> SeqAccess<'j> for Elements<'_, 'j> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'j>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if !self.advance()? {
            return Ok(None);
        }
        let element = seed.deserialize(&mut *self.reader)?;
        self.reader.pop_step();
        Ok(Some(element))
    }
}

struct Members<'r, 'j> {
    reader: &'r mut Reader<'j>,
    /// The latest one.
    key: Option<String>,
}

impl Members<'_, '_> {
    #[inline(never)]
    fn enter_key(&mut self) -> Result<Option<&str>> {
        if self.reader.peek() == Some(b'}') {
            return Ok(None);
        }
        self.reader.push_key("?");
        if self.key.is_some() {
            self.reader.require(b',')?;
        }
        let key = self.key.insert(self.reader.key()?);
        self.reader.pop_step();
        self.reader.push_key(key);
        Ok(Some(key))
    }

    #[inline(never)]
    fn enter_value(&mut self) -> Result<()> {
        self.reader.require(b':')?;
        self.reader.push_key(self.key.as_deref().unwrap_or_default());
        Ok(())
    }
}

impl<'j> MapAccess<'j> for Members<'_, 'j> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'j>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some(key) = self.enter_key()? else { return Ok(None) };
        let key = seed.deserialize(StrDeserializer::<Error>::new(key))?;
        self.reader.pop_step();
        Ok(Some(key))
    }

    fn next_value_seed<S: DeserializeSeed<'j>>(&mut self, seed: S) -> Result<S::Value> {
        self.enter_value()?;
        let value = seed.deserialize(&mut *self.reader)?;
        self.reader.pop_step();
        Ok(value)
    }
}

/// An enum's variant: `"name"`, or `{"name": value}`.
struct Variant<'r, 'j> {
    reader: &'r mut Reader<'j>,
    name: String,
    has_value: bool,
}

impl<'r, 'j> Variant<'r, 'j> {
    #[inline(never)]
    fn open(reader: &'r mut Reader<'j>) -> Result<Self> {
        let has_value = reader.peek() == Some(b'{');
        if has_value {
            reader.open(b'{', &"a variant")?;
        }
        match (reader.peek(), has_value) {
            (None | Some(b'"'), _) => {}
            (Some(b'}'), _) | (_, false) => return Err(reader.error_at_next_byte("expected value")),
            _ => {}
        }
        Ok(Self { name: reader.key()?, reader, has_value })
    }

    #[inline(never)]
    fn enter_value(&mut self) -> Result<()> {
        if self.has_value {
            self.reader.require(b':')?;
        }
        self.reader.push_key(&self.name);
        if self.has_value {
            return Ok(());
        }
        Err(Error::invalid_type(Unexpected::UnitVariant, &"newtype variant"))
    }

    #[inline(never)]
    fn close(&mut self) -> Result<()> {
        self.reader.pop_step();
        match self.reader.peek() {
            None | Some(b'}') => self.reader.close(b'}'),
            Some(_) => Err(self.reader.locate(Error::custom("expected value"))),
        }
    }
}

impl<'j> EnumAccess<'j> for &mut Variant<'_, 'j> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'j>>(self, seed: S) -> Result<(S::Value, Self)> {
        let variant = seed.deserialize(StrDeserializer::new(&self.name));
        Ok((variant.map_err(|error| self.reader.locate(error))?, self))
    }
}

impl<'j> VariantAccess<'j> for &mut Variant<'_, 'j> {
    type Error = Error;

    #[inline(never)]
    fn unit_variant(self) -> Result<()> {
        if !self.has_value {
            return Ok(());
        }
        self.enter_value()?;
        self.reader.null(&"unit")?;
        self.close()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'j>>(self, seed: S) -> Result<S::Value> {
        self.enter_value()?;
        let value = seed.deserialize(&mut *self.reader)?;
        self.close().map(|()| value)
    }

    fn tuple_variant<V: Visitor<'j>>(self, _length: usize, visitor: V) -> Result<V::Value> {
        self.struct_variant(&[], visitor)
    }

    fn struct_variant<V: Visitor<'j>>(self, _fields: &[&str], visitor: V) -> Result<V::Value> {
        self.enter_value()?;
        let value = self.reader.deserialize_any(visitor)?;
        self.close().map(|()| value)
    }
}

#[cfg(test)]
mod tests {
    use super::{super::file::Config, *};

    const SAMPLE: &str = r#"{"namespace": "sh\u006fp", "service": ["weir", "1s", "T"], "shards": 3,
 "tags": {"a": {"jwt": "sub", "secret": true}, "b": {"connection": {"peer": null}}},
 "registry": {"client": "a"}, "on_outage": "deny", "memory": {},
 "limits": [{"name": "a", "cost": {"tag": "a"}, "cell": {"rate": 5, "period": "1s"},
   "match": {"methods": ["GET"], "except": ["/a", {"tags": {"a": "1"}}]}}],
 "idempotency": [{"name": "a", "caller": ["a", "b"], "key": "body", "release_on": [401]}],
 "lookups": [{"name": "a", "id": "text", "from": {"protobuf": "/1"}, "bloom": null}]}"#;

    fn through_serde_json(json: &[u8]) -> std::result::Result<Config, ConfigError> {
        let mut reader = serde_json::Deserializer::from_slice(json);
        let config = serde_path_to_error::deserialize(&mut reader)
            .map_err(|error| config_error(&error.path().to_string(), error.inner()))?;
        reader.end().map_err(|error| config_error("", &error)).map(|()| config)
    }

    fn assert_same(json: &[u8]) {
        let [own, theirs] = [read(json), through_serde_json(json)].map(|it| format!("{it:?}"));
        assert_eq!(own, theirs, "{}", String::from_utf8_lossy(json));
    }

    #[test]
    fn every_small_edit_reads_as_with_serde_json() {
        read::<Config>(SAMPLE.as_bytes()).unwrap();
        let pieces =
            r#"|,|:| |[|]|{|}|"|\|n|0|-1|1.5|1e999|true|null|[]|{}|"x"|"\ud800"|"name":"a","#;
        let pieces: Vec<&[u8]> =
            pieces.split('|').map(str::as_bytes).chain([&b"\xff"[..], b"\n"]).collect();
        for at in 0..=SAMPLE.len() {
            let (before, after) = SAMPLE.as_bytes().split_at(at);
            let mut values = serde_json::Deserializer::from_slice(after).into_iter::<Value>();
            let value_length = values.next().and_then(Result::ok).map(|_| values.byte_offset());
            for removed in [0, 1, after.len()].into_iter().chain(value_length) {
                for piece in &pieces {
                    assert_same(&[before, piece, after.get(removed..).unwrap_or(&[])].concat());
                }
            }
        }
    }

    #[test]
    fn nesting_is_limited_as_with_serde_json() {
        for depth in [61, 62, 63, 10_000] {
            let (open, close) = (r#"{"except":["#.repeat(depth), "]}".repeat(depth));
            assert_same(format!(r#"{{"limits":[{{"match":{open}{close}}}]}}"#).as_bytes());
        }
    }
}
