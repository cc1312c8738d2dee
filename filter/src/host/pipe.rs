//! Calls on the bytes of one connection, or of one HTTP stream that has been upgraded.

use super::{
    abi::{Buffer, ContextId, Message, Side, Transport, checked},
    context,
    seam::host,
};

/// Proof that hostcalls are pointed at it. It must not be kept across an `await`.
pub struct Pipe(Transport);

impl Pipe {
    /// `None` if Envoy no longer has it.
    pub fn of(id: ContextId, transport: Transport) -> Option<Self> {
        context::enter(id).then_some(Self(transport))
    }

    fn buffer(&self, side: Side) -> Buffer {
        match self.0 {
            Transport::Http => Buffer::Body(Message::Stream(side)),
            Transport::Tcp => Buffer::Data(side),
        }
    }

    pub fn read(&self, side: Side, start: usize, length: usize) -> Option<Vec<u8>> {
        checked("read a connection", host().buffer(self.buffer(side), start, length))
    }

    /// Replaces all that Envoy has buffered.
    pub fn write(&self, side: Side, bytes: &[u8]) -> Option<()> {
        checked("write to a connection", host().set_buffer(self.buffer(side), bytes))
    }

    /// Sends on all that is buffered from the client, and then its end of stream if that has come.
    pub fn resume(&self) -> Option<()> {
        checked("resume a connection", host().resume_client(self.0))
    }

    pub fn close(&self) {
        checked("close a connection", host().close(self.0));
    }
}
