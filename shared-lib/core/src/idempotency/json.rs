//! Canonical JSON, in one pass and with no tree.
//!
//! Two documents get the same bytes when they differ only in member order, white space, or the
//! spelling of escapes and numbers. Numbers stay exact, where RFC 8785 would round large integers
//! together. The bytes are for hashing, and are not JSON.

use crate::config::Pointer;

/// A deeper document is compared by its bytes.
pub const MAX_DEPTH: usize = 128;

/// Ends a string or a number. UTF-8 never uses this byte, so nothing needs escaping.
const END: u8 = 0xff;

/// `None` if `json` is not JSON. Values at `ignore` are left out. For each of `capture`, the
/// value's canonical bytes are returned, empty if there is none.
pub fn canonical(
    json: &[u8],
    ignore: &[Pointer],
    capture: &[Pointer],
) -> Option<(Vec<u8>, Vec<Vec<u8>>)> {
    str::from_utf8(json).ok()?;
    let mut root = Watch::default();
    ignore.iter().for_each(|pointer| root.at(pointer.steps()).ignored = true);
    for (index, pointer) in capture.iter().enumerate() {
        root.at(pointer.steps()).captures.push(index);
    }
    let mut writer = Writer {
        rest: json,
        out: Vec::with_capacity(json.len() + 16),
        members: Vec::with_capacity(32),
        scratch: Vec::new(),
        captured: vec![Vec::new(); capture.len()],
    };
    writer.value(Some(&root), 0)?;
    writer.next_token().is_none().then_some((writer.out, writer.captured))
}

/// Whether canonical bytes are those of nothing, of `null` or of `""`.
pub fn is_blank(canonical: &[u8]) -> bool {
    matches!(canonical, [] | [b'n'] | [b'"', END])
}

/// The pointers, as a tree that is walked along with the document.
#[derive(Default)]
struct Watch<'p> {
    children: Vec<(&'p str, Watch<'p>)>,
    ignored: bool,
    captures: Vec<usize>,
}

impl<'p> Watch<'p> {
    fn at(&mut self, steps: &'p [String]) -> &mut Self {
        let Some((step, deeper)) = steps.split_first() else { return self };
        let known = self.children.iter().position(|(name, _)| name == step);
        let child = known.map_or_else(Watch::default, |index| self.children.swap_remove(index).1);
        self.children.push_mut((step, child)).1.at(deeper)
    }

    fn child(&self, step: &[u8]) -> Option<&Self> {
        self.children.iter().find(|(name, _)| name.as_bytes() == step).map(|(_, child)| child)
    }
}

/// Where one member of an object lies in the output.
#[derive(Clone, Copy)]
struct Member {
    /// The first bytes of its name, which settle most comparisons.
    prefix: u64,
    start: usize,
    name_end: usize,
    end: usize,
}

struct Writer<'j> {
    rest: &'j [u8],
    out: Vec<u8>,
    /// The members of every object that is still open.
    members: Vec<Member>,
    scratch: Vec<u8>,
    captured: Vec<Vec<u8>>,
}

impl Writer<'_> {
    #[inline(always)]
    fn next_token(&mut self) -> Option<u8> {
        loop {
            match *self.rest.split_off_first()? {
                b' ' | b'\n' | b'\r' | b'\t' => {}
                token => return Some(token),
            }
        }
    }

    fn eat(&mut self, text: &[u8]) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    /// Takes `close` if it comes next.
    fn closes(&mut self, close: u8) -> bool {
        let before = self.rest;
        let closes = self.next_token() == Some(close);
        if !closes {
            self.rest = before;
        }
        closes
    }

    fn value(&mut self, watch: Option<&Watch>, depth: usize) -> Option<()> {
        let start = self.out.len();
        match self.next_token()? {
            b'"' => self.string()?,
            b'{' if depth < MAX_DEPTH => self.object(watch, depth + 1)?,
            b'[' if depth < MAX_DEPTH => self.array(watch, depth + 1)?,
            b't' if self.eat(b"rue") => self.out.push(b't'),
            b'f' if self.eat(b"alse") => self.out.push(b'f'),
            b'n' if self.eat(b"ull") => self.out.push(b'n'),
            first @ (b'-' | b'0'..=b'9') => self.number(first)?,
            _ => return None,
        }
        for &index in watch.iter().flat_map(|watch| &watch.captures) {
            self.captured.get_mut(index)?.extend(self.out.get(start..)?);
        }
        Some(())
    }

    fn array(&mut self, watch: Option<&Watch>, depth: usize) -> Option<()> {
        self.out.push(b'[');
        let watch = watch.filter(|watch| !watch.children.is_empty());
        let mut closed = self.closes(b']');
        let mut index = 0_usize;
        while !closed {
            let start = self.out.len();
            let child = watch.and_then(|watch| watch.child(index.to_string().as_bytes()));
            self.value(child, depth)?;
            if child.is_some_and(|child| child.ignored) {
                self.out.truncate(start);
            }
            closed = self.separator(b']')?;
            index += 1;
        }
        self.out.push(b']');
        Some(())
    }

    fn object(&mut self, watch: Option<&Watch>, depth: usize) -> Option<()> {
        self.out.push(b'{');
        let first_member = self.members.len();
        let mut closed = self.closes(b'}');
        while !closed {
            let start = self.out.len();
            self.next_token().filter(|&token| token == b'"')?;
            self.string()?;
            let name_end = self.out.len();
            let name = self.out.get(start + 1..name_end - 1)?;
            let prefix = name.iter().take(8).fold(0, |prefix, &byte| prefix << 8 | u64::from(byte));
            let child = watch.and_then(|watch| watch.child(name));
            self.next_token().filter(|&token| token == b':')?;
            self.value(child, depth)?;
            if child.is_some_and(|child| child.ignored) {
                self.out.truncate(start);
            } else {
                self.members.push(Member { prefix, start, name_end, end: self.out.len() });
            }
            closed = self.separator(b'}')?;
        }
        self.sort_members(first_member)?;
        self.out.push(b'}');
        Some(())
    }

    /// Reads a comma or `close`, and says whether it was `close`.
    fn separator(&mut self, close: u8) -> Option<bool> {
        self.next_token()
            .filter(|&token| token == b',' || token == close)
            .map(|token| token == close)
    }

    /// The sort is stable, because parsers differ on which of two equal names wins.
    fn sort_members(&mut self, first: usize) -> Option<()> {
        let members = self.members.get_mut(first..)?;
        let name = |member: &Member| self.out.get(member.start..member.name_end);
        let order =
            |a: &Member, b: &Member| a.prefix.cmp(&b.prefix).then_with(|| name(a).cmp(&name(b)));
        if !members.is_sorted_by(|a, b| order(a, b).is_le()) {
            let start = members.first()?.start;
            members.sort_by(order);
            self.scratch.clear();
            self.scratch.reserve(self.out.len() - start);
            for member in members {
                self.scratch.extend_from_slice(self.out.get(member.start..member.end)?);
            }
            self.out.truncate(start);
            self.out.extend_from_slice(&self.scratch);
        }
        self.members.truncate(first);
        Some(())
    }

    fn string(&mut self) -> Option<()> {
        self.out.push(b'"');
        loop {
            self.copy_plain_words();
            match *self.rest.split_off_first()? {
                b'"' => break,
                b'\\' => self.escape()?,
                ..b' ' => return None,
                byte => self.out.push(byte),
            }
        }
        self.out.push(END);
        Some(())
    }

    /// Copies eight bytes at a time, up to a quote, a backslash or a control character.
    #[inline(always)]
    fn copy_plain_words(&mut self) {
        const ONES: u64 = u64::MAX / 255;
        let below = |word: u64, bound: u64| word.wrapping_sub(ONES * bound) & !word & (ONES << 7);
        while let Some(bytes) = self.rest.first_chunk::<8>() {
            let word = u64::from_le_bytes(*bytes);
            let special = below(word ^ (ONES * b'"' as u64), 1)
                | below(word ^ (ONES * b'\\' as u64), 1)
                | below(word, b' ' as u64);
            let plain = special.trailing_zeros() as usize / 8;
            self.out.extend_from_slice(bytes);
            self.out.truncate(self.out.len() - 8 + plain);
            self.rest = self.rest.get(plain..).unwrap_or_default();
            if plain < 8 {
                return;
            }
        }
    }

    fn escape(&mut self) -> Option<()> {
        let byte = match *self.rest.split_off_first()? {
            byte @ (b'"' | b'\\' | b'/') => byte,
            b'b' => 8,
            b'f' => 12,
            b'n' => b'\n',
            b'r' => b'\r',
            b't' => b'\t',
            b'u' => {
                let first = self.code_unit()?;
                let paired = (0xd800..0xdc00).contains(&first) && self.eat(b"\\u");
                let second = if paired { Some(self.code_unit()?) } else { None };
                let letter = char::decode_utf16([first].into_iter().chain(second)).next()?.ok()?;
                self.out.extend(letter.encode_utf8(&mut [0; 4]).as_bytes());
                return Some(());
            }
            _ => return None,
        };
        self.out.push(byte);
        Some(())
    }

    fn code_unit(&mut self) -> Option<u16> {
        let mut digits = self.rest.split_off(..4)?.iter();
        digits.try_fold(0, |unit, &digit| Some(unit << 4 | char::from(digit).to_digit(16)? as u16))
    }

    /// Writes the sign, the digits without outer zeros, and a power of ten.
    fn number(&mut self, first: u8) -> Option<()> {
        let start = self.out.len();
        self.out.push(if first == b'-' { b'-' } else { b'+' });
        let lead = if first == b'-' { *self.rest.split_off_first()? } else { first };
        match lead {
            b'0' => {}
            b'1'..=b'9' => {
                self.out.push(lead);
                self.digits(start + 1);
            }
            _ => return None,
        }
        let mut exponent = 0_i64;
        if self.eat(b".") {
            exponent = -(Some(self.digits(start + 1)).filter(|&count| count > 0)? as i64);
        }
        if self.eat(b"e") || self.eat(b"E") {
            exponent = exponent.checked_add(self.exponent()?)?;
        }
        while self.out.pop_if(|digit| *digit == b'0').is_some() {
            exponent = exponent.checked_add(1)?;
        }
        if self.out.len() == start + 1 {
            *self.out.last_mut()? = b'+';
        } else if let Ok(small) = i8::try_from(exponent) {
            self.out.extend_from_slice(&[b'e', small as u8]);
        } else {
            self.out.push(b'E');
            self.out.extend_from_slice(&exponent.to_le_bytes());
        }
        self.out.push(END);
        Some(())
    }

    /// Copies a run of digits, except zeros that would come first, and counts them all.
    #[inline(always)]
    fn digits(&mut self, first_place: usize) -> usize {
        let mut count = 0;
        while let [digit @ b'0'..=b'9', rest @ ..] = self.rest {
            if *digit != b'0' || self.out.len() > first_place {
                self.out.push(*digit);
            }
            (self.rest, count) = (rest, count + 1);
        }
        count
    }

    fn exponent(&mut self) -> Option<i64> {
        let length = self.rest.iter().take_while(|byte| b"+-0123456789".contains(byte)).count();
        str::from_utf8(self.rest.split_off(..length)?).ok()?.parse().ok()
    }
}
