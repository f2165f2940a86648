//! Tavor's address vectors, which the card reads from a region of the queue pair's domain.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use bareverbs::backend::mthca::{self, Slots};
use bareverbs::backend::{DmaBuffer, Id, NewAddress, Object, Owned};
use bareverbs::mthca::layout::AddressVector;
use bareverbs::{Access, Lkey, Result};

use super::provider::register_ring;
use crate::uverbs::{Handle, Session};

const PER_PAGE: u32 = 128;

struct Page {
    /// Before the memory, so that it is deregistered first.
    region: Handle,
    memory: DmaBuffer,
    slots: Slots,
}

/// Each domain's pages. One goes with its last vector, and so before its domain.
#[derive(Default)]
pub struct Pages(Mutex<Vec<(Id, Weak<Page>)>>);

struct Vector {
    page: Arc<Page>,
    slot: u32,
}

impl Pages {
    pub fn store(
        &self,
        session: &Arc<Session>,
        pd: Id,
        vector: AddressVector,
    ) -> Result<NewAddress> {
        let mut pages = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // The page that served last is kept at the end, so a search seldom looks further.
        let found = pages.iter().enumerate().rev().find_map(|(index, (owner, page))| {
            let page = (*owner == pd).then(|| page.upgrade())??;
            Some((index, Vector { slot: page.slots.take(PER_PAGE)?, page }))
        });
        let object = match found {
            Some((index, object)) => {
                let last = pages.len() - 1;
                pages.swap(index, last);
                object
            }
            None => {
                let memory =
                    session.services().dma.pages(PER_PAGE as usize * AddressVector::SIZE)?;
                let region = register_ring(session, pd, &memory, Access::empty())?;
                let page = Arc::new(Page { region, memory, slots: Slots::default() });
                pages.retain(|(_, page)| page.strong_count() != 0);
                pages.push((pd, Arc::downgrade(&page)));
                Vector { slot: page.slots.take(PER_PAGE).unwrap_or(0), page }
            }
        };
        let offset = object.slot as usize * AddressVector::SIZE;
        // SAFETY: the slot is inside the page, and is this vector's alone.
        unsafe { object.page.memory.cpu().add(offset).cast().write(vector) };
        let vector = mthca::registered_address(Lkey(object.page.region.id.number), offset as u64);
        Ok(NewAddress {
            object: Some(Owned::new(session.services().private, object)?.into()),
            vector,
        })
    }
}

impl Object for Vector {
    fn id(&self) -> Id {
        Id { number: self.slot, ..self.page.region.id }
    }

    /// The card keeps no state for a vector.
    fn destroy(&self) -> Result<()> {
        self.page.slots.give(self.slot);
        Ok(())
    }
}
