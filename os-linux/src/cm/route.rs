//! Which card leads to an address.

use std::time::{Duration, Instant};

use bareverbs::backend::manager::Purpose;
use bareverbs::connect::{Address, Refusal};
use bareverbs::{Error, Guid, Result};

use super::channel::{Channel, Id, RESOLVE_MILLIS};
use crate::abi::cm::event;
use crate::sys;

/// The card and the port that the kernel would connect from.
pub fn card_for(address: &Address) -> Result<(Guid, u8)> {
    let id = Id::new(&Channel::open()?, 1, Purpose::Connection, address)?;
    id.resolve(Purpose::Connection, 0xffff, None, address)?;
    let patience = 2 * Duration::from_millis(RESOLVE_MILLIS.into());
    let start = Instant::now();
    while let Some(left) = patience.checked_sub(start.elapsed()) {
        sys::wait_readable(&id.channel.file, left);
        match id.channel.next_event()?.map(|it| it.event) {
            Some(event::ADDR_RESOLVED) => return id.binding().map(|it| (it.guid, it.port)),
            Some(_) => return Err(Refusal::NoRoute.into()),
            None => {}
        }
    }
    Err(Error::timeout("the route to that address", patience))
}
