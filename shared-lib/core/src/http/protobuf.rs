//! Finds fields in a protobuf message by number, with no schema.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Varint(u64),
    Fixed(&'a [u8]),
    Bytes(&'a [u8]),
}

pub struct Field<'a> {
    pub number: u64,
    pub value: Value<'a>,
    encoded: &'a [u8],
}

/// The value at a path of field numbers. As in protobuf itself, the last one written wins.
pub fn find<'a>(message: &'a [u8], path: &[u64]) -> Option<Value<'a>> {
    let (&number, deeper) = path.split_first()?;
    let mut named = fields(message)?.into_iter().rev().filter(|field| field.number == number);
    named.find_map(|field| match field.value {
        value if deeper.is_empty() => Some(value),
        Value::Bytes(inner) => find(inner, deeper),
        _ => None,
    })
}

/// The message without the fields at these paths, in a form that is only fit for hashing.
pub fn without(message: &[u8], paths: &[&[u64]]) -> Option<Vec<u8>> {
    let mut kept = Vec::with_capacity(message.len());
    for field in fields(message)? {
        let named = paths.iter().filter_map(|path| path.split_first());
        let deeper: Vec<&[u64]> =
            named.filter_map(|(first, rest)| (*first == field.number).then_some(rest)).collect();
        match field.value {
            _ if deeper.iter().any(|path| path.is_empty()) => {}
            Value::Bytes(inner) if !deeper.is_empty() => {
                let inner = without(inner, &deeper)?;
                // No real field starts with a zero byte.
                kept.push(0);
                kept.extend(field.number.to_le_bytes());
                kept.extend((inner.len() as u64).to_le_bytes());
                kept.extend(inner);
            }
            _ => kept.extend(field.encoded),
        }
    }
    Some(kept)
}

/// `None` if the message is malformed.
fn fields(mut rest: &[u8]) -> Option<Vec<Field<'_>>> {
    std::iter::from_fn(|| (!rest.is_empty()).then(|| field(&mut rest))).collect()
}

/// The fields of a message, up to the first that is malformed.
pub fn each_field(mut rest: &[u8]) -> impl Iterator<Item = Field<'_>> {
    std::iter::from_fn(move || field(&mut rest))
}

fn field<'a>(rest: &mut &'a [u8]) -> Option<Field<'a>> {
    let start = *rest;
    let tag = varint(rest).filter(|tag| tag >> 3 != 0)?;
    let value = match tag & 7 {
        0 => Value::Varint(varint(rest)?),
        1 => Value::Fixed(rest.split_off(..8)?),
        2 => {
            let length = usize::try_from(varint(rest)?).ok()?;
            Value::Bytes(rest.split_off(..length)?)
        }
        5 => Value::Fixed(rest.split_off(..4)?),
        _ => return None,
    };
    Some(Field { number: tag >> 3, value, encoded: start.get(..start.len() - rest.len())? })
}

fn varint(rest: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *rest.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}
