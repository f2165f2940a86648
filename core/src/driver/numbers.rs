//! The numbers of a card's objects.

use crate::backend::{Allocator, Private};
use crate::{Error, Result};

/// Hands out the lowest free number of a range, which keeps a table's mapped part small.
pub struct Numbers {
    what: &'static str,
    first: u32,
    count: u32,
    used: Private<[u32]>,
    /// No word before this one has a free bit.
    search_from: usize,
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
        Ok(Self { what, first, count, used, search_from: 0, taken: 0, turn: 0 })
    }

    pub fn take(&mut self) -> Result<u32> {
        let mut words = self.used.iter_mut().enumerate().skip(self.search_from);
        let free = words.find(|(_, word)| **word != u32::MAX).filter(|_| self.taken < self.count);
        let (index, word) = free.ok_or(Error::Exhausted { what: self.what, limit: self.count })?;
        let bit = word.trailing_ones();
        *word |= 1 << bit;
        self.search_from = index;
        self.taken += 1;
        self.turn = self.turn.wrapping_add(1);
        Ok(self.first + index as u32 * u32::BITS + bit)
    }

    /// Frees a number. One that is not taken, which only a card could name, is ignored.
    pub fn give(&mut self, number: u32) {
        let place = number.wrapping_sub(self.first);
        let (index, bit) = ((place / u32::BITS) as usize, 1 << (place % u32::BITS));
        if let Some(word) = self.used.get_mut(index).filter(|word| **word & bit != 0) {
            *word &= !bit;
            self.search_from = self.search_from.min(index);
            self.taken -= 1;
        }
    }

    /// How many are in use.
    pub fn taken(&self) -> u32 {
        self.taken
    }

    /// Differs after each `take`. In a number's spare bits, it keeps a stale key or packet from
    /// matching the number's next holder.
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
}
