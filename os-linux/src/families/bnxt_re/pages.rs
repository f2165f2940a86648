//! The pages that the driver offers through methods of its own.

use std::ptr::NonNull;
use std::sync::Arc;

use bareverbs::Result;
use zerocopy::IntoBytes;

use crate::sys::{self, Mapping};
use crate::uverbs::Session;

/// A driver numbers its own objects, methods and attributes from here.
const OWN: u16 = 0x1000;
const PAGE_OBJECT: u16 = OWN;
const ALARM_OBJECT: u16 = OWN + 1;
const TOGGLE_OBJECT: u16 = OWN + 2;
/// The methods of each, and their first two attributes.
const CREATE: u16 = OWN;
const DESTROY: u16 = OWN + 1;
const HANDLE: u16 = OWN;
const TYPE: u16 = OWN + 1;

/// What pacing needs.
#[derive(Clone, Copy)]
pub enum PacingPage {
    /// The card's registers, one of which tells how full its queue of doorbells is.
    Registers = 1,
    /// The kernel's settings.
    Settings = 2,
}

/// Returns where a page is to be mapped from. It lasts as long as the context.
pub fn offer(session: &Session, page: PacingPage) -> Result<u64> {
    const INDEX: u16 = OWN + 2;
    const OFFSET: u16 = OWN + 3;
    const LENGTH: u16 = OWN + 4;
    let (mut index, mut offset, mut length) = (0u32, 0u64, 0u32);
    let method =
        (session.method(PAGE_OBJECT, CREATE).object(HANDLE, 0).constant(TYPE, page as u64))
            .output(INDEX, index.as_mut_bytes())
            .output(OFFSET, offset.as_mut_bytes())
            .output(LENGTH, length.as_mut_bytes());
    session.invoke("ALLOC_PAGE", method)?;
    Ok(offset)
}

/// Tells the kernel that the card's queue of doorbells is nearly full.
pub fn raise_alarm(session: &Session) {
    // The wait that follows is the same either way.
    _ = session.invoke("NOTIFY_DRV", session.method(ALARM_OBJECT, CREATE));
}

/// On P7, the word in which the kernel keeps the toggle of a completion queue's last notification.
pub struct Toggle {
    page: Option<Mapping>,
    handle: u32,
    session: Arc<Session>,
}

impl Toggle {
    pub fn of_cq(session: &Arc<Session>, cqn: u32) -> Result<Self> {
        const FOR_CQ: u64 = 0;
        const QUEUE: u16 = OWN + 2;
        const PAGE: u16 = OWN + 3;
        const OFFSET: u16 = OWN + 4;
        const LENGTH: u16 = OWN + 5;
        let (mut page, mut offset, mut length) = (0u64, 0u32, 0u32);
        let method =
            (session.method(TOGGLE_OBJECT, CREATE).object(HANDLE, 0).constant(TYPE, FOR_CQ))
                .input(QUEUE, cqn.as_bytes())
                .output(PAGE, page.as_mut_bytes())
                .output(OFFSET, offset.as_mut_bytes())
                .output(LENGTH, length.as_mut_bytes());
        let handle = session.invoke("GET_TOGGLE_MEM", method)?;
        let mut toggle = Self { page: None, handle, session: session.clone() };
        toggle.page = Some(session.map_read_only(page, sys::page_size())?);
        Ok(toggle)
    }

    pub fn word(&self) -> Option<NonNull<u32>> {
        self.page.as_ref().map(|page| page.start().cast())
    }
}

impl Drop for Toggle {
    fn drop(&mut self) {
        self.page = None;
        let method = self.session.method(TOGGLE_OBJECT, DESTROY).object(HANDLE, self.handle);
        // If this fails, the kernel frees it with the context.
        _ = self.session.invoke("RELEASE_TOGGLE_MEM", method);
    }
}
