//! The canonical bytes as they are written, and the reordering of an object's members in them.
//!
//! Most pieces are a few bytes long, and in Wasm a copy of unknown length is a call into the host.
//! So pieces are written in whole blocks, and the next one overwrites the excess.

use std::cmp::Ordering;

use crate::digest::Hasher;

pub const BLOCK_BYTES: usize = 16;
pub type Block = [u8; BLOCK_BYTES];

/// A larger object is replaced by its digest, or each level above it would move it again.
const LARGEST_MOVED: usize = 4096;

pub struct Output {
    buffer: Vec<u8>,
    pub length: usize,
}

/// Where one member of an object lies.
#[derive(Clone, Copy)]
pub struct Member {
    /// The first bytes of its name, which settle most comparisons.
    prefix: u64,
    start: usize,
    end: usize,
}

impl Output {
    /// No value's canonical form is more than twice as long as its text and the comma after it.
    pub fn for_text(length: usize) -> Self {
        Self { buffer: vec![0; 2 * length + 2 * BLOCK_BYTES], length: 0 }
    }

    pub fn into_bytes(mut self) -> Vec<u8> {
        self.buffer.truncate(self.length);
        self.buffer
    }

    pub fn since(&self, start: usize) -> Option<&[u8]> {
        self.buffer.get(start..self.length)
    }

    #[inline(always)]
    pub fn push(&mut self, byte: u8) -> Option<()> {
        self.write(&[byte], 1)
    }

    /// Keeps the first `count` of these bytes.
    #[inline(always)]
    pub fn write<const N: usize>(&mut self, bytes: &[u8; N], count: usize) -> Option<()> {
        *self.buffer.get_mut(self.length..)?.first_chunk_mut()? = *bytes;
        self.length += count;
        Some(())
    }

    /// The member that was just written, whose name is `name_length` long with its marks.
    #[inline(always)]
    pub fn member(&self, start: usize, name_length: usize) -> Option<Member> {
        let first = u64::from_be_bytes(*self.buffer.get(start + 1..)?.first_chunk()?);
        let prefix = first & !u64::MAX.unbounded_shr(8 * name_length.min(9) as u32 - 8);
        Some(Member { prefix, start, end: self.length })
    }

    /// Ends the object that began at `start`. The sort is stable, because parsers differ on which
    /// of two equal names wins.
    pub fn close_object(
        &mut self,
        start: usize,
        members: &mut [Member],
        scratch: &mut Vec<u8>,
    ) -> Option<()> {
        members.sort_by(|a, b| a.prefix.cmp(&b.prefix).then_with(|| self.compare_names(a, b)));
        if !members.is_sorted_by_key(|member| member.start) {
            scratch.clear();
            scratch.extend_from_slice(self.buffer.get(start..self.length + BLOCK_BYTES)?);
            self.length = start + 1;
            for member in members {
                for from in (member.start..member.end).step_by(BLOCK_BYTES) {
                    let block: &Block = scratch.get(from - start..)?.first_chunk()?;
                    self.write(block, BLOCK_BYTES.min(member.end - from))?;
                }
            }
        }
        if self.length - start <= LARGEST_MOVED {
            return self.push(b'}');
        }
        let digest = Hasher::new("object").part(self.since(start)?).finish();
        self.length = start;
        self.push(b'#')?;
        self.write(&digest.0, digest.0.len())
    }

    /// It stops at the first difference, or one long name would be read again for each other member.
    #[cold]
    fn compare_names(&self, a: &Member, b: &Member) -> Ordering {
        let name = |member: &Member| {
            self.buffer.iter().skip(member.start).take_while(|&&byte| byte != super::END)
        };
        name(a).cmp(name(b))
    }
}
