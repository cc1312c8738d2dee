//! Reads the head of a client's packet: all of it, but for a publish's payload.

use serde::Deserialize;

pub(super) const CONNECT: u8 = 1;
pub(super) const CONNACK: u8 = 2;
const PUBLISH: u8 = 3;
pub(super) const PUBACK: u8 = 4;
pub(super) const PUBREC: u8 = 5;
pub(super) const PUBCOMP: u8 = 7;
const SUBSCRIBE: u8 = 8;
pub(super) const SUBACK: u8 = 9;
const UNSUBSCRIBE: u8 = 10;
pub(super) const PINGREQ: u8 = 12;
const DISCONNECT: u8 = 14;
const AUTH: u8 = 15;

const MAX_HEAD_BYTES: usize = 256 << 10;
const MAX_FILTERS: usize = 1000;
const TOPIC_ALIAS: u8 = 0x23;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("its first packet is no CONNECT of MQTT 3.1, 3.1.1 or 5")]
    NotMqtt,
    #[error("{0}")]
    Packet(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V3_1,
    V3_1_1,
    V5,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum PacketType {
    Connect,
    Publish,
    Subscribe,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    /// Of all of it.
    pub length: usize,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Connect(Connect),
    Publish {
        topic: String,
        qos: u8,
        is_resent: bool,
        id: u16,
        alias: Option<u16>,
    },
    Subscribe {
        id: u16,
        filters: Vec<String>,
    },
    Auth,
    /// No limit is about it.
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Connect {
    pub version: Version,
    pub client_id: Vec<u8>,
    pub username: Vec<u8>,
}

/// Why reading stopped.
enum Stop {
    Incomplete,
    Malformed(Malformed),
}

type Read<T> = Result<T, Stop>;

fn malformed<T>(reason: &'static str) -> Read<T> {
    Err(Stop::Malformed(Malformed::Packet(reason)))
}

fn finish<T>(read: Read<T>) -> Result<Option<T>, Malformed> {
    match read {
        Ok(value) => Ok(Some(value)),
        Err(Stop::Incomplete) => Ok(None),
        Err(Stop::Malformed(error)) => Err(error),
    }
}

struct Reader<'b> {
    bytes: &'b [u8],
    at: usize,
    /// Where the packet ends, which may be beyond what has arrived.
    end: usize,
}

/// Where a packet's body starts and ends. `None` until its fixed header has arrived.
pub(super) fn body_range(bytes: &[u8]) -> Result<Option<[usize; 2]>, Malformed> {
    finish(Reader::open(bytes).map(|(_, reader)| [reader.at, reader.end]))
}

/// `None` until the head has arrived. With no `version` yet, it must be a CONNECT.
pub(super) fn read_head(
    bytes: &[u8],
    version: Option<Version>,
) -> Result<Option<Packet>, Malformed> {
    if version.is_none() && bytes.first().is_some_and(|first| first >> 4 != CONNECT) {
        return Err(Malformed::NotMqtt);
    }
    finish(Reader::open(bytes).and_then(|(first, mut reader)| {
        let kind = match (first >> 4, version) {
            (_, None) => Kind::Connect(reader.connect()?),
            (PUBLISH, Some(version)) => reader.publish(first, version)?,
            (SUBSCRIBE, Some(version)) => reader.filters(version, 1)?,
            (UNSUBSCRIBE, Some(version)) => reader.filters(version, 0).map(|_| Kind::Other)?,
            (PUBACK..=PUBCOMP, Some(version)) => reader.reason(2, version).map(|()| Kind::Other)?,
            (DISCONNECT, Some(version)) => reader.reason(0, version).map(|()| Kind::Other)?,
            (AUTH, Some(Version::V5)) => reader.reason(0, Version::V5).map(|()| Kind::Auth)?,
            (PINGREQ, _) => Kind::Other,
            _ => return malformed("it sent a second CONNECT, or a packet that no client may"),
        };
        // A broker that goes by the fields would take what follows them for further packets.
        if reader.at < reader.end && first >> 4 != PUBLISH {
            return malformed("a packet is longer than its fields");
        }
        Ok(Packet { length: reader.end, kind })
    }))
}

/// Whether a stream starts as a CONNECT does. `None` until that is known.
pub(super) fn starts_with_connect(bytes: &[u8]) -> Option<bool> {
    if bytes.first()? >> 4 != CONNECT {
        return Some(false);
    }
    // Some brokers ignore the length.
    let unbounded = |(_, reader)| Reader { end: usize::MAX, ..reader }.version();
    let version = finish(Reader::open(bytes).and_then(unbounded));
    version.transpose().map(|version| version.is_ok())
}

/// `None` if no packet can be that long.
pub(super) fn fixed_header(first: u8, mut length: usize) -> Option<Vec<u8>> {
    let mut header = vec![first];
    while length > 0x7f {
        header.push(length as u8 | 0x80);
        length >>= 7;
    }
    header.push(length as u8);
    (header.len() <= 5).then_some(header)
}

impl<'b> Reader<'b> {
    /// Reads the fixed header, and gives its first byte.
    fn open(bytes: &'b [u8]) -> Read<(u8, Self)> {
        let mut reader = Self { bytes, at: 0, end: usize::MAX };
        let (first, length) = (reader.byte()?, reader.variable_number()?);
        Ok((first, Self { end: reader.at + length, ..reader }))
    }

    fn take(&mut self, count: usize) -> Read<&'b [u8]> {
        let end = self.at + count;
        if end > self.end {
            return malformed("a field runs past the end of its packet");
        } else if end > MAX_HEAD_BYTES {
            return malformed("a packet has over 256 KB before its payload");
        }
        let taken = self.bytes.get(self.at..end).ok_or(Stop::Incomplete)?;
        self.at = end;
        Ok(taken)
    }

    fn byte(&mut self) -> Read<u8> {
        Ok(self.take(1)?.first().copied().unwrap_or_default())
    }

    fn number(&mut self) -> Read<u16> {
        Ok(u16::from_be_bytes([self.byte()?, self.byte()?]))
    }

    fn variable_number(&mut self) -> Read<usize> {
        let mut number = 0;
        for shift in [0, 7, 14, 21] {
            let byte = self.byte()?;
            number |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        malformed("a length has over four bytes")
    }

    fn field(&mut self) -> Read<&'b [u8]> {
        let length = self.number()?;
        self.take(length.into())
    }

    /// A broker that is written in C might end it at a NUL, and so see another topic or client.
    fn text(bytes: &[u8]) -> Read<&str> {
        let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        text.map_or_else(|| malformed("a topic or a name is not UTF-8, or has a NUL"), Ok)
    }

    fn properties(&mut self, version: Version) -> Read<&'b [u8]> {
        let length = if version == Version::V5 { self.variable_number()? } else { 0 };
        self.take(length)
    }

    fn version(&mut self) -> Read<Version> {
        let length = self.number()?;
        let name = if matches!(length, 4 | 6) { self.take(length.into())? } else { &[] };
        // A bridge sets the high bit.
        match (name, self.byte()? & 0x7f) {
            (b"MQIsdp", 3) => Ok(Version::V3_1),
            (b"MQTT", 3 | 4) => Ok(Version::V3_1_1),
            (b"MQTT", 5) => Ok(Version::V5),
            _ => Err(Stop::Malformed(Malformed::NotMqtt)),
        }
    }

    fn connect(&mut self) -> Read<Connect> {
        const HAS_WILL: u8 = 0x04;
        const HAS_PASSWORD: u8 = 0x40;
        const HAS_USERNAME: u8 = 0x80;
        let (version, flags, _keep_alive) = (self.version()?, self.byte()?, self.number()?);
        self.properties(version)?;
        let client_id = self.field()?;
        if flags & HAS_WILL != 0 {
            let (_properties, _topic, _payload) =
                (self.properties(version)?, self.field()?, self.field()?);
        }
        // MQTT 3.1 lets a flag be set with no field.
        let mut optional = |flag| {
            let is_there = flags & flag != 0 && (self.at < self.end || version != Version::V3_1);
            if is_there { self.field() } else { Ok(&[][..]) }
        };
        let (username, _password) = (optional(HAS_USERNAME)?, optional(HAS_PASSWORD)?);
        let [client_id, username] = [Self::text(client_id)?, Self::text(username)?].map(Vec::from);
        Ok(Connect { version, client_id, username })
    }

    fn publish(&mut self, first: u8, version: Version) -> Read<Kind> {
        let (qos, is_resent, topic) = (first >> 1 & 3, first & 8 != 0, self.field()?);
        let id = if qos > 0 { self.number()? } else { 0 };
        let (alias, topic) = (Self::topic_alias(self.properties(version)?)?, Self::text(topic)?);
        if qos == 3 || qos > 0 && id == 0 {
            return malformed("a PUBLISH has QoS 3, or the packet id 0");
        } else if topic.is_empty() && alias.is_none() || topic.contains(['+', '#']) {
            return malformed("a PUBLISH has no topic, or a wildcard in it");
        }
        Ok(Kind::Publish { topic: topic.to_owned(), qos, is_resent, id, alias })
    }

    fn topic_alias(properties: &'b [u8]) -> Read<Option<u16>> {
        let (mut reader, mut alias) =
            (Self { bytes: properties, at: 0, end: properties.len() }, None);
        while reader.at < reader.end {
            match reader.byte()? {
                0x01 => drop(reader.take(1)?),
                0x02 => drop(reader.take(4)?),
                0x03 | 0x08 | 0x09 => drop(reader.field()?),
                0x0b => drop(reader.variable_number()?),
                0x26 => drop((reader.field()?, reader.field()?)),
                TOPIC_ALIAS if alias.is_none() => alias = Some(reader.number()?),
                _ => return malformed("a PUBLISH has an unknown property, or two aliases"),
            }
        }
        Ok(alias)
    }

    /// After `id_bytes`, MQTT 5 may have a code, and then properties.
    fn reason(&mut self, id_bytes: usize, version: Version) -> Read<()> {
        self.take(id_bytes + usize::from(version == Version::V5 && self.at + id_bytes < self.end))?;
        if self.at < self.end { self.properties(version).map(drop) } else { Ok(()) }
    }

    /// Each is followed by `option_bytes`.
    fn filters(&mut self, version: Version, option_bytes: usize) -> Read<Kind> {
        // All of it first, so that one that trickles in is not read again and again.
        Self { ..*self }.take(self.end - self.at)?;
        let (id, _properties, mut filters) =
            (self.number()?, self.properties(version)?, Vec::new());
        while self.at < self.end || filters.is_empty() {
            if filters.len() == MAX_FILTERS {
                return malformed("a packet has over 1,000 filters");
            }
            let (filter, _options) = (self.field()?, self.take(option_bytes)?);
            filters.push(Self::text(filter)?.to_owned());
        }
        Ok(Kind::Subscribe { id, filters })
    }
}
