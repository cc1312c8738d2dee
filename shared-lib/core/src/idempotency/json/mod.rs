//! Canonical JSON, in one pass and with no tree.
//!
//! Two documents get the same bytes when they differ only in member order, white space, or the
//! spelling of escapes and numbers. Numbers stay exact, where RFC 8785 would round large integers
//! together. The bytes are for hashing, and are not JSON.

mod output;
mod pointers;
mod scalars;

use output::{Member, Output};
use pointers::Pointers;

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
    let mut writer = Writer {
        rest: json,
        out: Output::for_text(json.len()),
        members: Vec::with_capacity(32),
        scratch: Vec::new(),
        captured: vec![Vec::new(); capture.len()],
    };
    writer.value(Some(&Pointers::new(ignore, capture)), 0)?;
    writer.next_token().is_none().then(|| (writer.out.into_bytes(), writer.captured))
}

/// Whether canonical bytes are those of nothing, of `null` or of `""`.
pub fn is_blank(canonical: &[u8]) -> bool {
    matches!(canonical, [] | [b'n'] | [b'"', END])
}

struct Writer<'j> {
    rest: &'j [u8],
    out: Output,
    /// The members of every object that is still open.
    members: Vec<Member>,
    scratch: Vec<u8>,
    captured: Vec<Vec<u8>>,
}

// Only objects and arrays are calls. The rest is inlined into them, which is what makes this fast.
impl Writer<'_> {
    #[inline(always)]
    fn value(&mut self, pointers: Option<&Pointers>, depth: usize) -> Option<()> {
        let start = self.out.length;
        match self.next_token()? {
            b'"' => self.string(),
            b'{' if depth < MAX_DEPTH => {
                self.object(pointers.filter(|p| p.has_children()), depth + 1)
            }
            b'[' if depth < MAX_DEPTH => {
                self.array(pointers.filter(|p| p.has_children()), depth + 1)
            }
            b't' if self.eat(b"rue") => self.out.push(b't'),
            b'f' if self.eat(b"alse") => self.out.push(b'f'),
            b'n' if self.eat(b"ull") => self.out.push(b'n'),
            first @ (b'-' | b'0'..=b'9') => self.number(first),
            _ => None,
        }?;
        if let Some(pointers) = pointers {
            for &place in &pointers.captures {
                self.captured.get_mut(place)?.extend(self.out.since(start)?);
            }
        }
        Some(())
    }

    #[inline(never)]
    fn array(&mut self, pointers: Option<&Pointers>, depth: usize) -> Option<()> {
        self.out.push(b'[')?;
        let mut closed = self.closes(b']');
        let mut index = 0_usize;
        while !closed {
            let start = self.out.length;
            let child = pointers.and_then(|pointers| pointers.child(index.to_string().as_bytes()));
            self.value(child, depth)?;
            if child.is_some_and(|child| child.ignored) {
                self.out.length = start;
            }
            closed = self.separator(b']')?;
            index += 1;
        }
        self.out.push(b']')
    }

    #[inline(never)]
    fn object(&mut self, pointers: Option<&Pointers>, depth: usize) -> Option<()> {
        let (object_start, first_member) = (self.out.length, self.members.len());
        self.out.push(b'{')?;
        let mut closed = self.closes(b'}');
        while !closed {
            let start = self.out.length;
            self.next_token().filter(|&token| token == b'"')?;
            self.string()?;
            let name_length = self.out.length - start;
            let name = || self.out.since(start + 1)?.strip_suffix(&[END]);
            let child = pointers.and_then(|pointers| pointers.child(name()?));
            self.next_token().filter(|&token| token == b':')?;
            self.value(child, depth)?;
            if child.is_some_and(|child| child.ignored) {
                self.out.length = start;
            } else {
                self.members.push(self.out.member(start, name_length)?);
            }
            closed = self.separator(b'}')?;
        }
        let members = self.members.get_mut(first_member..)?;
        self.out.close_object(object_start, members, &mut self.scratch)?;
        self.members.truncate(first_member);
        Some(())
    }

    #[inline(always)]
    fn next_token(&mut self) -> Option<u8> {
        loop {
            let token = *self.rest.split_off_first()?;
            if token > b' ' || !matches!(token, b' ' | b'\n' | b'\r' | b'\t') {
                return Some(token);
            }
        }
    }

    #[inline(always)]
    fn eat(&mut self, text: &[u8]) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    /// Takes `close` if it comes next.
    #[inline(always)]
    fn closes(&mut self, close: u8) -> bool {
        let before = self.rest;
        let closes = self.next_token() == Some(close);
        if !closes {
            self.rest = before;
        }
        closes
    }

    /// Reads a comma or `close`, and says whether it was `close`.
    #[inline(always)]
    fn separator(&mut self, close: u8) -> Option<bool> {
        self.next_token()
            .filter(|&token| token == b',' || token == close)
            .map(|token| token == close)
    }
}
