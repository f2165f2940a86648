//! Objects whose numbers the card chooses.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::ops::Range;

use super::{Function, violation};
use crate::Rule;

/// Every number is taken.
pub(crate) struct Full;

/// Gives out the lowest free number, so that a driver meets old numbers again at once.
pub(crate) struct Table<T> {
    /// What violations call an object.
    noun: &'static str,
    numbers: Range<u32>,
    slots: Vec<Option<T>>,
    free: BTreeSet<u32>,
}

impl<T> Table<T> {
    pub(crate) fn new(noun: &'static str, numbers: Range<u32>) -> Self {
        Self { noun, numbers, slots: Vec::new(), free: BTreeSet::new() }
    }

    /// A table for the Ethernet side. It starts at 1, so that a number left at zero is caught.
    pub(crate) fn of(noun: &'static str, count: u16) -> Self {
        Self::new(noun, 1..1 + u32::from(count))
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// The number that the next object gets.
    pub(crate) fn vacancy(&self) -> Result<u32, Full> {
        let number = self.free.first().copied();
        let number = number.unwrap_or(self.numbers.start + self.slots.len() as u32);
        self.numbers.contains(&number).then_some(number).ok_or(Full)
    }

    pub(crate) fn insert(&mut self, object: T) -> Result<u32, Full> {
        let number = self.vacancy()?;
        match self.free.pop_first() {
            Some(_) => self.slots[(number - self.numbers.start) as usize] = Some(object),
            None => self.slots.push(Some(object)),
        }
        Ok(number)
    }

    #[inline]
    pub(crate) fn get(&mut self, number: u32) -> Option<&mut T> {
        self.slots.get_mut(number.checked_sub(self.numbers.start)? as usize)?.as_mut()
    }

    #[inline]
    pub(crate) fn peek(&self, number: u32) -> Option<&T> {
        self.slots.get(number.checked_sub(self.numbers.start)? as usize)?.as_ref()
    }

    /// The object that a driver has named.
    #[inline]
    pub(crate) fn named(&mut self, function: &mut Function, number: u32) -> Result<&mut T, Rule> {
        let noun = self.noun;
        self.get(number).ok_or_else(|| violation!(function, ObjectState, "no {noun} {number}"))
    }

    pub(crate) fn remove(&mut self, function: &mut Function, number: u32) -> Result<T, Rule> {
        self.named(function, number)?;
        self.free.insert(number);
        self.slots[(number - self.numbers.start) as usize].take().ok_or(Rule::ObjectState)
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut T)> {
        self.numbers.clone().zip(&mut self.slots).filter_map(|(n, slot)| Some((n, slot.as_mut()?)))
    }
}
