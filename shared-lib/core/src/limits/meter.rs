//! Reads a request's true cost from its response, as that passes.

use std::io::{self, Write};

use flate2::write::{MultiGzDecoder, ZlibDecoder};

use crate::{
    config::{CostSource, Settle},
    http::{Answer, Headers, encoding, grpc},
    json_scan::{Found, Scanner},
};

const MAX_TOKEN_BYTES: usize = 1024;
/// So that a small response cannot keep the worker busy for long.
const MAX_SCANNED_BYTES: usize = 256 << 20;
const DATA_FIELD: &[u8] = b"data:";

pub struct Meter {
    settle: Settle,
    status: Option<u16>,
    /// A gRPC call's comes last.
    awaits_status: bool,
    in_header: Option<u32>,
    body: Option<Decoder>,
}

/// What a response says of its request's charge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    /// There was no response, or only its status matters and is listed.
    Stands,
    Free,
    Cost(u32),
    /// It should have given a cost, and did not. This stands in for it.
    Missing(u32),
}

enum Decoder {
    Plain(Body),
    Gzip(MultiGzDecoder<Body>),
    Deflate(ZlibDecoder<Body>),
}

/// Keeps the last number at the pointer.
struct Body {
    scanner: Scanner,
    /// In server-sent events, how much of this line has been `data:`, or `None` if it is another.
    line: Option<usize>,
    is_events: bool,
    follows_return: bool,
    scanned: usize,
    data_lines: u32,
    cost: Option<u32>,
}

impl Meter {
    pub fn new(settle: &Settle) -> Self {
        Self {
            settle: settle.clone(),
            status: None,
            awaits_status: false,
            in_header: None,
            body: None,
        }
    }

    pub fn read_head(&mut self, head: &Answer) {
        self.status = Some(head.status);
        self.awaits_status = head.headers.media_type().starts_with("application/grpc");
        self.read_trailers(&head.headers);
        let Some(CostSource::Json(pointer)) = &self.settle.cost else { return };
        let body = Body {
            scanner: Scanner::new(pointer, MAX_TOKEN_BYTES),
            line: Some(0),
            is_events: head.headers.media_type() == "text/event-stream",
            follows_return: false,
            scanned: 0,
            data_lines: 0,
            cost: None,
        };
        self.body = match encoding::coding(&head.headers).as_deref() {
            None => Some(Decoder::Plain(body)),
            Some(b"gzip") => Some(Decoder::Gzip(MultiGzDecoder::new(body))),
            Some(b"deflate") => Some(Decoder::Deflate(ZlibDecoder::new(body))),
            Some(_) => None,
        };
    }

    pub fn wants_body(&self) -> bool {
        self.body.is_some()
    }

    /// After an error, what was found before it still counts.
    pub fn read_chunk(&mut self, chunk: &[u8]) {
        let decoder: &mut dyn Write = match &mut self.body {
            Some(Decoder::Plain(body)) => body,
            Some(Decoder::Gzip(decoder)) => decoder,
            Some(Decoder::Deflate(decoder)) => decoder,
            None => return,
        };
        decoder.write_all(chunk).ok();
        decoder.flush().ok();
    }

    pub fn read_trailers(&mut self, trailers: &Headers) {
        self.status = trailers.number("grpc-status").map(grpc::http_status).or(self.status);
        self.awaits_status &= !trailers.has("grpc-status");
        if let Some(CostSource::Header(name)) = &self.settle.cost {
            self.in_header = trailers.all(name).filter_map(cost_in).max().or(self.in_header);
        }
    }

    /// A replay did not reach the application, so it used none of what the response tells.
    pub fn reading(&self, charged: u32, is_replay: bool) -> Reading {
        let Some(status) = self.status else { return Reading::Stands };
        let body = self.body.as_ref().map(|decoder| match decoder {
            Decoder::Plain(body) => body,
            Decoder::Gzip(decoder) => decoder.get_ref(),
            Decoder::Deflate(decoder) => decoder.get_ref(),
        });
        // A client can cut a stream before its last event. A model sends about a token in each.
        let estimate = charged.max(body.map_or(0, |body| body.data_lines));
        match self.settle.cost {
            _ if !self.settle.counts(status) && !self.awaits_status => Reading::Free,
            None => Reading::Stands,
            Some(_) if is_replay => Reading::Free,
            Some(_) => (self.in_header.or(body.and_then(|body| body.cost)))
                .map_or(Reading::Missing(self.settle.otherwise.unwrap_or(estimate)), Reading::Cost),
        }
    }
}

fn cost_in(text: &[u8]) -> Option<u32> {
    let number: f64 = str::from_utf8(text).ok()?.trim().trim_matches('"').parse().ok()?;
    (number >= 0.0).then(|| number.ceil() as u32)
}

impl Body {
    fn scan(&mut self, json: &[u8]) {
        let cost = &mut self.cost;
        self.scanner.feed(json, &mut |Found { token, is_exact }| {
            *cost = cost_in(&token).filter(|_| is_exact).or(*cost);
        });
    }

    fn scan_events(&mut self, mut bytes: &[u8]) {
        loop {
            if self.line.is_none_or(|matched| matched == DATA_FIELD.len()) {
                let length = memchr::memchr2(b'\r', b'\n', bytes).unwrap_or(bytes.len());
                let text = bytes.split_off(..length).unwrap_or_default();
                self.line.inspect(|_| self.scan(text));
            }
            let Some(&byte) = bytes.split_off_first() else { return };
            let follows_return = std::mem::replace(&mut self.follows_return, byte == b'\r');
            match byte {
                b'\n' if follows_return => {}
                b'\r' | b'\n' if self.line == Some(0) => self.scanner.restart(),
                b'\r' | b'\n' => self.line = Some(0),
                _ => {
                    let matched =
                        self.line.filter(|&matched| DATA_FIELD.get(matched) == Some(&byte));
                    self.line = matched.map(|matched| matched + 1);
                    self.data_lines += u32::from(self.line == Some(DATA_FIELD.len()));
                }
            }
        }
    }
}

impl Write for Body {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.scanned = self.scanned.saturating_add(bytes.len());
        match self.is_events {
            _ if self.scanned > MAX_SCANNED_BYTES => return Err(io::ErrorKind::FileTooLarge.into()),
            true => self.scan_events(bytes),
            false => self.scan(bytes),
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
