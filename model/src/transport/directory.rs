//! A card's queue pairs by their numbers.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use bareverbs::Qpn;

/// A map that finds the same number again at once. A request looks its queue pair up at its
/// doorbell, at each turn and for each answer, and only the first of these searches.
#[derive(Debug)]
pub(super) struct Directory<T> {
    places: BTreeMap<Qpn, usize>,
    slots: Vec<Option<Box<T>>>,
    vacant: Vec<usize>,
    latest: Option<(Qpn, usize)>,
}

impl<T> Directory<T> {
    pub(super) fn new() -> Self {
        Self { places: BTreeMap::new(), slots: Vec::new(), vacant: Vec::new(), latest: None }
    }

    /// The number must be free.
    pub(super) fn insert(&mut self, qpn: Qpn, value: T) {
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[place] = Some(Box::new(value));
        self.places.insert(qpn, place);
    }

    pub(super) fn remove(&mut self, qpn: Qpn) -> Option<Box<T>> {
        let place = self.places.remove(&qpn)?;
        self.latest = None;
        self.vacant.push(place);
        self.slots[place].take()
    }

    pub(super) fn get(&self, qpn: Qpn) -> Option<&T> {
        self.slots[*self.places.get(&qpn)?].as_deref()
    }

    #[inline]
    pub(super) fn get_mut(&mut self, qpn: Qpn) -> Option<&mut T> {
        let place = match self.latest {
            Some((latest, place)) if latest == qpn => place,
            _ => self.latest.insert((qpn, *self.places.get(&qpn)?)).1,
        };
        self.slots[place].as_deref_mut()
    }

    /// In the order of their numbers.
    pub(super) fn iter(&self) -> impl Iterator<Item = (Qpn, &T)> {
        self.places.iter().filter_map(|(&qpn, &place)| Some((qpn, self.slots[place].as_deref()?)))
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().filter_map(Option::as_deref_mut)
    }
}
