//! Strings and numbers, each in one spelling.

use wide::u8x16;

use super::{
    END, Writer,
    output::{BLOCK_BYTES, Block},
};

impl Writer<'_> {
    #[inline(always)]
    pub(super) fn string(&mut self) -> Option<()> {
        self.out.push(b'"')?;
        loop {
            if let Some(block) = self.rest.first_chunk() {
                let plain = plain_bytes(block);
                self.out.write(block, plain)?;
                self.rest = self.rest.get(plain..)?;
                if plain == BLOCK_BYTES {
                    continue;
                }
            }
            match *self.rest.split_off_first()? {
                b'"' => return self.out.push(END),
                b'\\' => self.escape()?,
                ..b' ' => return None,
                byte => self.out.push(byte)?,
            }
        }
    }

    #[inline(never)]
    fn escape(&mut self) -> Option<()> {
        let letter = match *self.rest.split_off_first()? {
            byte @ (b'"' | b'\\' | b'/') => byte.into(),
            b'b' => '\x08',
            b'f' => '\x0c',
            b'n' => '\n',
            b'r' => '\r',
            b't' => '\t',
            b'u' => {
                let first = self.code_unit()?;
                let paired = (0xd800..0xdc00).contains(&first) && self.eat(b"\\u");
                let second = if paired { Some(self.code_unit()?) } else { None };
                char::decode_utf16([first].into_iter().chain(second)).next()?.ok()?
            }
            _ => return None,
        };
        let mut encoded = [0; 4];
        let length = letter.encode_utf8(&mut encoded).len();
        self.out.write(&encoded, length)
    }

    fn code_unit(&mut self) -> Option<u16> {
        let mut digits = self.rest.split_off(..4)?.iter();
        digits.try_fold(0, |unit, &digit| Some(unit << 4 | char::from(digit).to_digit(16)? as u16))
    }

    /// Writes any sign, the digits without outer zeros, and any power of ten. Zero has none of them.
    #[inline(always)]
    pub(super) fn number(&mut self, first: u8) -> Option<()> {
        let start = self.out.length;
        self.out.write(b"-", usize::from(first == b'-'))?;
        let first_place = self.out.length;
        match if first == b'-' { *self.rest.split_off_first()? } else { first } {
            b'0' => {}
            lead @ b'1'..=b'9' => {
                self.out.push(lead)?;
                self.digits(first_place)?;
            }
            _ => return None,
        }
        let mut exponent = 0_i64;
        if self.eat(b".") {
            exponent = -(self.digits(first_place).filter(|&count| count > 0)? as i64);
        }
        if self.eat(b"e") || self.eat(b"E") {
            exponent = exponent.checked_add(self.exponent()?)?;
        }
        while self.out.since(first_place)?.last() == Some(&b'0') {
            (self.out.length, exponent) = (self.out.length - 1, exponent.checked_add(1)?);
        }
        match i8::try_from(exponent) {
            _ if self.out.length == first_place => self.out.length = start,
            Ok(0) => {}
            Ok(small) => self.out.write(&[b'e', small as u8], 2)?,
            Err(_) => {
                self.out.push(b'E')?;
                self.out.write(&exponent.to_le_bytes(), size_of::<i64>())?;
            }
        }
        self.out.push(END)
    }

    /// Copies a run of digits, except zeros that would come first, and counts them all.
    #[inline(always)]
    fn digits(&mut self, first_place: usize) -> Option<usize> {
        let mut count = 0;
        while let [digit @ b'0'..=b'9', rest @ ..] = self.rest {
            if *digit != b'0' || self.out.length > first_place {
                self.out.push(*digit)?;
            }
            (self.rest, count) = (rest, count + 1);
        }
        Some(count)
    }

    #[inline(never)]
    fn exponent(&mut self) -> Option<i64> {
        let length = self.rest.iter().take_while(|byte| b"+-0123456789".contains(byte)).count();
        str::from_utf8(self.rest.split_off(..length)?).ok()?.parse().ok()
    }
}

/// How many bytes come before a quote, a backslash or a control character.
#[inline(always)]
fn plain_bytes(block: &Block) -> usize {
    let bytes = u8x16::from_array(*block);
    let is = |byte| bytes.simd_eq(u8x16::splat(byte));
    let is_control = bytes.min(u8x16::splat(b' ' - 1)).simd_eq(bytes);
    ((is(b'"') | is(b'\\') | is_control).to_bitmask() as u16).trailing_zeros() as usize
}
