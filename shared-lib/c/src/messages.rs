//! Claims, extends, completes and releases messages.

use std::{ffi::c_char, ptr, time::Duration};

use weir::{Consumer, Ticket};

use crate::{
    error::{Error, boundary},
    handle::Handle,
    pointers::{array, c_string, free_text, optional_text, output, reference, text},
};

/// One delivery of a message. Zero it first: 0 and NULL mean the default.
#[repr(C)]
pub struct Message {
    /// Consumers with different names each handle a message once.
    pub consumer: *const c_char,
    /// The id that the message's producer gave it.
    pub id: *const c_char,
    /// JSON is compared by its meaning, and anything else by its bytes. NULL is JSON's `null`, as in the API.
    pub payload: *const u8,
    pub payload_size: usize,
    /// 32 random hex digits, new for each delivery. After a transient error, claim again under the
    /// same attempt: if the first claim was committed, this gets its ticket.
    pub attempt: *const c_char,
    /// How long handling may take. Default: 60 seconds.
    pub deadline_ms: u64,
    /// How long the id is remembered afterwards. Default: 24 hours.
    pub ttl_ms: u64,
    /// Hand out a message whose outcome is unknown again, with `is_recovery`.
    pub recover: bool,
}

/// What to do with a message.
#[derive(Default)]
#[repr(C)]
pub enum Turn {
    /// The call failed.
    #[default]
    WeirTurnNone = 0,
    /// Handle it, and then complete or release `ticket`.
    WeirTurnFirst = 1,
    /// It was handled before, with `result`. Acknowledge it.
    WeirTurnDuplicate = 2,
    /// Another attempt is handling it. Have it delivered again after `retry_after_ms`.
    WeirTurnRunning = 3,
    /// An attempt took it and never reported back. Send it to a dead-letter queue, with `key`.
    WeirTurnUnknown = 4,
    /// Its id was used before for a different payload. Send it to a dead-letter queue.
    WeirTurnOtherPayload = 5,
}

/// The answer to a claim. Fields that `turn` does not name are 0. Free them with weir_claim_free.
#[derive(Default)]
#[repr(C)]
pub struct Claim {
    pub turn: Turn,
    pub ticket: *mut c_char,
    /// With a ticket: an earlier attempt may have handled the message.
    pub is_recovery: bool,
    /// NULL if the result was not kept.
    pub result: *mut u8,
    pub result_size: usize,
    pub retry_after_ms: u64,
    /// Names the message to `weir key show` and `weir key resolve`.
    pub key: *mut c_char,
}

/// Claims a message, and says what to do with it. It waits for Postgres for up to 10 seconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_claim(
    weir: *const Handle,
    message: *const Message,
    claim: *mut Claim,
) -> *mut Error {
    boundary(|| unsafe {
        let claim = output(claim, "claim")?;
        let (handle, message) = (reference(weir, "weir")?, reference(message, "message")?);
        let consumer =
            configured(handle.weir.consumer(&text(message.consumer, "consumer")?), message);
        let id = text(message.id, "id")?;
        let payload = array(message.payload, message.payload_size, "payload")?;
        let payload = if message.payload.is_null() { b"null" } else { payload }.to_vec();
        let attempt =
            optional_text(message.attempt, "attempt")?.map(|it| it.parse()).transpose()?;
        *claim = to_c(handle.run(async move {
            let message = weir::Message::new(&id, &payload);
            consumer.claim(attempt.map_or(message, |attempt| message.with_attempt(attempt))).await
        })?);
        Ok(())
    })
}

/// Frees what a claim points to, and zeroes it. The struct itself is yours.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_claim_free(claim: *mut Claim) {
    let Some(Claim { mut ticket, mut key, result, result_size, .. }) =
        unsafe { claim.as_mut() }.map(std::mem::take)
    else {
        return;
    };
    unsafe {
        free_text(&mut ticket);
        free_text(&mut key);
        if !result.is_null() {
            drop(Box::from_raw(ptr::slice_from_raw_parts_mut(result, result_size)));
        }
    }
}

/// Moves the deadline to this long from now. After WEIR_ERROR_KIND_SUPERSEDED, stop the work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_extend(
    weir: *const Handle,
    ticket: *const c_char,
    deadline_ms: u64,
) -> *mut Error {
    boundary(|| {
        let (handle, consumer, ticket) = unsafe { with_ticket(weir, ticket) }?;
        if deadline_ms == 0 {
            return Err(weir::Error::new(weir::ErrorKind::Invalid, "`deadline_ms` is 0"));
        }
        handle
            .run(async move { consumer.extend(&ticket, Duration::from_millis(deadline_ms)).await })
    })
}

/// Records that the message was handled. Duplicates get `result`, unless it is over 16 MB. After a
/// transient error, call this again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_complete(
    weir: *const Handle,
    ticket: *const c_char,
    result: *const u8,
    result_size: usize,
) -> *mut Error {
    boundary(|| {
        let (handle, consumer, ticket) = unsafe { with_ticket(weir, ticket) }?;
        let result = unsafe { array(result, result_size, "result") }?.to_vec();
        handle.run(async move { consumer.complete(&ticket, &result).await })
    })
}

/// Records that the message was certainly not handled, so that its next delivery is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_release(weir: *const Handle, ticket: *const c_char) -> *mut Error {
    boundary(|| {
        let (handle, consumer, ticket) = unsafe { with_ticket(weir, ticket) }?;
        handle.run(async move { consumer.release(&ticket).await })
    })
}

/// A ticket holds its whole claim, so any consumer can end it.
unsafe fn with_ticket<'a>(
    weir: *const Handle,
    ticket: *const c_char,
) -> weir::Result<(&'a Handle, Consumer, Ticket)> {
    let handle = unsafe { reference(weir, "weir") }?;
    Ok((handle, handle.weir.consumer(""), unsafe { text(ticket, "ticket") }?.parse()?))
}

fn configured(mut consumer: Consumer, message: &Message) -> Consumer {
    if message.deadline_ms > 0 {
        consumer = consumer.with_deadline(Duration::from_millis(message.deadline_ms));
    }
    if message.ttl_ms > 0 {
        consumer = consumer.with_ttl(Duration::from_millis(message.ttl_ms));
    }
    if message.recover { consumer.recovering() } else { consumer }
}

fn to_c(turn: weir::Turn) -> Claim {
    let only = |turn| Claim { turn, ..Claim::default() };
    match turn {
        weir::Turn::First(ticket) => Claim {
            ticket: c_string(&ticket).into_raw(),
            is_recovery: ticket.is_recovery(),
            ..only(Turn::WeirTurnFirst)
        },
        weir::Turn::Duplicate(None) => only(Turn::WeirTurnDuplicate),
        weir::Turn::Duplicate(Some(result)) => Claim {
            result_size: result.len(),
            result: Box::into_raw(result.into_boxed_slice()).cast(),
            ..only(Turn::WeirTurnDuplicate)
        },
        weir::Turn::Running { retry_after } => Claim {
            retry_after_ms: retry_after.as_millis() as u64 + 1,
            ..only(Turn::WeirTurnRunning)
        },
        weir::Turn::Unknown { key } => {
            Claim { key: c_string(&key).into_raw(), ..only(Turn::WeirTurnUnknown) }
        }
        weir::Turn::OtherPayload => only(Turn::WeirTurnOtherPayload),
    }
}
