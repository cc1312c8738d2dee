//! Finds the values at one pointer in JSON that arrives in pieces, and keeps none of the rest.
//!
//! It does not check the syntax. Documents may follow one another, and each member of an array at
//! the top counts as a document, unless the pointer starts with an index.

use crate::config::Pointer;

#[derive(Debug, PartialEq, Eq)]
pub struct Found {
    /// A string, number or literal as it was written. Empty for an object or an array.
    pub token: Vec<u8>,
    /// Not if a name on the way had another letter case, which Go's decoder accepts.
    pub is_exact: bool,
}

/// An open object or array that lies on the pointer's way.
struct Level {
    /// For an array, of the member that is being read.
    index: Option<usize>,
    /// Whether that member is the pointer's next step, and if so whether exactly.
    step: Option<bool>,
}

pub struct Scanner {
    steps: Vec<String>,
    max_token_bytes: usize,
    levels: Vec<Level>,
    /// How many more are open inside the last level, off the pointer's way.
    skipped: usize,
    token: Vec<u8>,
    is_in_string: bool,
    is_escaped: bool,
}

impl Scanner {
    /// A longer name or value is cut short.
    pub fn new(pointer: &Pointer, max_token_bytes: usize) -> Self {
        Self {
            steps: pointer.steps().to_vec(),
            max_token_bytes,
            levels: Vec::new(),
            skipped: 0,
            token: Vec::new(),
            is_in_string: false,
            is_escaped: false,
        }
    }

    /// Forgets a document that did not end.
    pub fn restart(&mut self) {
        self.levels.clear();
        self.token.clear();
        (self.skipped, self.is_in_string, self.is_escaped) = (0, false, false);
    }

    pub fn feed(&mut self, mut bytes: &[u8], found: &mut dyn FnMut(Found)) {
        loop {
            if self.is_in_string && !self.is_escaped {
                let plain = memchr::memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len());
                self.keep(bytes.split_off(..plain).unwrap_or_default());
            }
            let Some(&byte) = bytes.split_off_first() else { return };
            match byte {
                _ if self.is_in_string => {
                    self.is_in_string = self.is_escaped || byte != b'"';
                    self.is_escaped = !self.is_escaped && byte == b'\\';
                    self.keep(&[byte]);
                }
                b'{' | b'[' => self.open(byte == b'[', found),
                b'}' | b']' if self.skipped > 0 => self.skipped -= 1,
                b',' | b':' if self.skipped > 0 => {}
                b'}' | b']' | b',' => self.end_member(byte != b',', found),
                b':' => self.end_name(),
                _ if byte.is_ascii_whitespace() => {}
                _ => {
                    self.is_in_string = byte == b'"';
                    self.keep(&[byte]);
                }
            }
        }
    }

    fn keep(&mut self, bytes: &[u8]) {
        if self.skipped == 0 {
            let room = self.max_token_bytes.saturating_sub(self.token.len());
            self.token.extend_from_slice(bytes.get(..room).unwrap_or(bytes));
        }
    }

    fn open(&mut self, is_array: bool, found: &mut dyn FnMut(Found)) {
        let (depth, is_on_way) =
            (self.levels.len(), self.levels.last().is_none_or(|it| it.step.is_some()));
        let next_index = self.steps.get(depth).map(|step| step.parse::<usize>().ok());
        match next_index {
            _ if self.skipped > 0 || !is_on_way => self.skipped += 1,
            None => {
                self.report(Vec::new(), found);
                self.skipped += 1;
            }
            Some(None) if is_array && depth == 0 => {}
            Some(index) => {
                let step = (is_array && index == Some(0)).then_some(true);
                self.levels.push(Level { index: is_array.then_some(0), step });
            }
        }
        self.token.clear();
    }

    fn end_name(&mut self) {
        let wanted = self.levels.len().checked_sub(1).and_then(|depth| self.steps.get(depth));
        if let (Some(level), Some(wanted)) = (self.levels.last_mut(), wanted) {
            let plain = self.token.strip_circumfix(b"\"", b"\"");
            level.step = match plain {
                Some(name) if name.is_ascii() && !name.contains(&b'\\') => {
                    name.eq_ignore_ascii_case(wanted.as_bytes()).then(|| name == wanted.as_bytes())
                }
                _ => serde_json::from_slice::<String>(&self.token).ok().and_then(|name| {
                    // To Go, the long s is an s. The Kelvin sign is a k to everybody.
                    let fold = |text: &str| text.to_lowercase().replace('\u{17f}', "s");
                    (fold(&name) == fold(wanted)).then(|| name == *wanted)
                }),
            };
        }
        self.token.clear();
    }

    fn end_member(&mut self, is_last: bool, found: &mut dyn FnMut(Found)) {
        let depth = self.levels.len();
        let is_wanted = self.levels.last().is_some_and(|level| level.step.is_some());
        if is_wanted && depth == self.steps.len() && !self.token.is_empty() {
            self.report(self.token.clone(), found);
        }
        self.token.clear();
        if is_last {
            self.levels.pop();
        } else if let Some(level) = self.levels.last_mut() {
            level.index = level.index.map(|index| index + 1);
            let wanted = || self.steps.get(depth - 1)?.parse().ok();
            level.step = level.index.filter(|&index| Some(index) == wanted()).map(|_| true);
        }
    }

    fn report(&self, token: Vec<u8>, found: &mut dyn FnMut(Found)) {
        found(Found { token, is_exact: self.levels.iter().all(|level| level.step == Some(true)) });
    }
}

#[cfg(test)]
mod tests {
    use super::Scanner;

    #[test]
    fn it_finds_the_same_however_the_text_is_cut() {
        for (pointer, json, expected) in [
            ("/a/b", r#"{"b":1,"x":{"a":{"b":2}},"a":{"c":"}\\\",","b" : 3 }}"#, "3"),
            ("/a/1/b", r#"{"a":[{"b":1},{"b":"x y"},{"b":3}]}"#, "\"x y\""),
            ("/a", r#"{"a":1}{"\u0061":2} [{"a":3},{"A":4}]"#, "1 2 3 ~4"),
            ("/a", r#"{"a":{"a":1},"a":[2],"b":{"a":3}}"#, " "),
            ("/0", "[[1],2]", ""),
        ] {
            for size in 1..=json.len() {
                let (mut scanner, mut all) =
                    (Scanner::new(&pointer.parse().unwrap(), 64), Vec::new());
                for piece in json.as_bytes().chunks(size) {
                    scanner.feed(piece, &mut |found| {
                        let mark = if found.is_exact { "" } else { "~" };
                        all.push(mark.to_owned() + str::from_utf8(&found.token).unwrap());
                    });
                }
                assert_eq!(all.join(" "), expected, "{json}");
            }
        }
    }
}
