//! The numbers of a card's objects.

use crate::backend::{Allocator, Private};
use crate::{Error, Result};

/// Hands out the lowest free number of a range, which keeps a table's mapped part small.
pub struct Numbers {
    what: &'static str,
    first: u32,
    count: u32,
    used: Private<[u32]>,
    /// No place before this one is free.
    search_from: u32,
    /// The place after the last one that `take_in_rotation` gave.
    cursor: u32,
    taken: u32,
    turn: u32,
}

impl Numbers {
    /// The private memory that `count` numbers take.
    pub const fn bytes(count: u32) -> usize {
        count.div_ceil(u32::BITS) as usize * size_of::<u32>()
    }

    /// `count` numbers from `first` on. `what` names them when they run out.
    pub fn new(private: Allocator, what: &'static str, first: u32, count: u32) -> Result<Self> {
        let used = private.slice(count.div_ceil(u32::BITS) as usize, |_| 0)?;
        Ok(Self { what, first, count, used, search_from: 0, cursor: 0, taken: 0, turn: 0 })
    }

    pub fn take(&mut self) -> Result<u32> {
        self.search_from = self.claim(self.search_from)?;
        self.turn = self.turn.wrapping_add(1);
        Ok(self.first + self.search_from)
    }

    /// Takes the next free number after the last one, so that a number waits for every other.
    /// The [`turn`](Self::turn) then counts the wraps.
    pub fn take_in_rotation(&mut self) -> Result<u32> {
        let place = self.claim(self.cursor)?;
        self.turn = self.turn.wrapping_add((place < self.cursor).into());
        self.cursor = place + 1;
        Ok(self.first + place)
    }

    /// Takes the place that the low bits of a card's own number name, unless it is taken. The count
    /// is a power of two, from zero on.
    pub fn take_low_bits(&mut self, number: u32) -> bool {
        let place = number & self.count.wrapping_sub(1);
        self.free_from(place) == Some(place) && self.claim(place).is_ok()
    }

    /// Takes the first free place from `start` on, or else the first of all.
    fn claim(&mut self, start: u32) -> Result<u32> {
        let exhausted = Error::Exhausted { what: self.what, limit: self.count };
        let place = self.free_from(start).or_else(|| self.free_from(0)).ok_or(exhausted)?;
        if let Some(word) = self.used.get_mut((place / u32::BITS) as usize) {
            *word |= 1 << (place % u32::BITS);
        }
        self.taken += 1;
        Ok(place)
    }

    /// The first free place from `start` on.
    fn free_from(&self, start: u32) -> Option<u32> {
        let mut passed = (1 << (start % u32::BITS)) - 1;
        let mut words = self.used.iter().enumerate().skip((start / u32::BITS) as usize);
        let place = words.find_map(|(index, word)| {
            let word = word | core::mem::take(&mut passed);
            (word != u32::MAX).then(|| index as u32 * u32::BITS + word.trailing_ones())
        });
        place.filter(|&place| place < self.count)
    }

    /// Frees a number. One that is not taken, which only a card could name, is ignored.
    pub fn give(&mut self, number: u32) {
        let place = number.wrapping_sub(self.first);
        let (index, bit) = ((place / u32::BITS) as usize, 1 << (place % u32::BITS));
        if let Some(word) = self.used.get_mut(index).filter(|word| **word & bit != 0) {
            *word &= !bit;
            self.search_from = self.search_from.min(place);
            self.taken -= 1;
        }
    }

    /// How many are in use.
    pub fn taken(&self) -> u32 {
        self.taken
    }

    /// Differs each time that one number is taken. In the number's spare bits, it keeps a stale key
    /// or packet from matching the next holder.
    pub fn turn(&self) -> u32 {
        self.turn
    }
}

#[cfg(test)]
mod tests {
    use std::alloc::System;

    use super::*;

    #[test]
    fn the_lowest_free_number_goes_first_and_the_count_is_exact() {
        let mut numbers = Numbers::new(Allocator(&System), "things", 100, 33).unwrap();
        assert!((100..133).all(|number| numbers.take() == Ok(number)));
        assert_eq!(numbers.take(), Err(Error::Exhausted { what: "things", limit: 33 }));
        for number in [132, 105, 105, 99, 133, 9000] {
            numbers.give(number);
        }
        assert_eq!([numbers.take(), numbers.take()], [Ok(105), Ok(132)]);
        assert!(numbers.take().is_err());
    }

    #[test]
    fn in_rotation_a_number_waits_for_every_other_and_comes_with_another_turn() {
        let mut numbers = Numbers::new(Allocator(&System), "things", 100, 33).unwrap();
        assert_eq!(numbers.take_in_rotation(), Ok(100));
        for (turn, number) in (0..3).flat_map(|turn| (101..133).map(move |number| (turn, number))) {
            assert_eq!((numbers.take_in_rotation(), numbers.turn()), (Ok(number), turn));
            numbers.give(number);
        }
        assert!((101..133).all(|number| numbers.take_in_rotation() == Ok(number)));
        assert_eq!(numbers.take_in_rotation(), Err(Error::Exhausted { what: "things", limit: 33 }));
    }
}
