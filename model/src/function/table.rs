//! Objects whose numbers the card chooses.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::ops::Range;

use super::{Outcome, Refusal};
use crate::Rule;
use crate::function::{Function, violation};

/// Gives out the lowest free number, so that a driver meets old numbers again at once.
pub(super) struct Table<T> {
    /// What violations call an object.
    noun: &'static str,
    numbers: Range<u32>,
    slots: Vec<Option<T>>,
    free: BTreeSet<u32>,
}

impl<T> Table<T> {
    pub(super) fn new(noun: &'static str, numbers: Range<u32>) -> Self {
        Self { noun, numbers, slots: Vec::new(), free: BTreeSet::new() }
    }

    /// A table for the Ethernet side. It starts at 1, so that a number left at zero is caught.
    pub(super) fn of(noun: &'static str, count: u16) -> Self {
        Self::new(noun, 1..1 + u32::from(count))
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// The number that the next object gets.
    pub(super) fn vacancy(&self) -> Outcome<u32> {
        let number = self.free.first().copied();
        let number = number.unwrap_or(self.numbers.start + self.slots.len() as u32);
        self.numbers.contains(&number).then_some(number).ok_or(Refusal::NoResources)
    }

    pub(super) fn insert(&mut self, object: T) -> Outcome<u32> {
        let number = self.vacancy()?;
        match self.free.pop_first() {
            Some(_) => self.slots[(number - self.numbers.start) as usize] = Some(object),
            None => self.slots.push(Some(object)),
        }
        Ok(number)
    }

    #[inline]
    pub(super) fn get(&mut self, number: u32) -> Option<&mut T> {
        self.slots.get_mut(number.checked_sub(self.numbers.start)? as usize)?.as_mut()
    }

    /// The object that a driver has named.
    #[inline]
    pub(super) fn named(&mut self, function: &mut Function, number: u32) -> Result<&mut T, Rule> {
        let noun = self.noun;
        self.get(number).ok_or_else(|| violation!(function, ObjectState, "no {noun} {number}"))
    }

    pub(super) fn remove(&mut self, function: &mut Function, number: u32) -> Result<T, Rule> {
        self.named(function, number)?;
        self.free.insert(number);
        self.slots[(number - self.numbers.start) as usize].take().ok_or(Rule::ObjectState)
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut T)> {
        self.numbers.clone().zip(&mut self.slots).filter_map(|(n, slot)| Some((n, slot.as_mut()?)))
    }
}
