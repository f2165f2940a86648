//! A bed of software cards, with their hooks.

use std::ops::Deref;

use bareverbs::{Device, Features, Profile};
use bareverbs_model::{Card, Fabric, Resources};

use super::bed::Bed;
use super::case::Outcome;
use super::spy::{Spy, Watch};
use crate::cards::Row;

/// The cards behind a [`Bed`], to which it dereferences.
#[derive(Debug)]
pub struct Lab {
    bed: Bed,
    pub row: Row,
    pub fabric: Fabric,
    /// The cards of the devices `a` and `b`.
    pub cards: [Card; 2],
    /// What their drivers do to their hosts.
    pub watches: [Watch; 2],
}

impl Lab {
    /// Runs `body` on new cards. Afterwards they must have seen no violation, and hold no memory.
    pub fn run(row: Row, body: impl FnOnce(&Self) -> Outcome) -> Outcome {
        let fabric = Fabric::new();
        let open = || -> Outcome<_> {
            let (card, watch) = (fabric.add(row.card)?, Watch::default());
            let host = Spy::new(card.host_with(row.host)?, &watch);
            Ok((Device::open_with(host, &row.profile)?, card, watch))
        };
        let a = open()?;
        let b = if row.loopback { a.clone() } else { open()? };
        assert_eq!(a.0.info().features, Features::all() - row.lacks, "the row's features");

        let (cards, watches) = ([a.1, b.1], [a.2, b.2]);
        let bed = Bed::new([a.0, b.0], row.port)?;
        let outcome = body(&Self { bed, row, fabric, cards: cards.clone(), watches });
        for card in cards {
            assert_eq!(card.take_violations(), [], "after {outcome:?}");
            assert_eq!(card.resources(), Resources::default(), "a leak, after {outcome:?}");
        }
        outcome
    }

    /// Runs `body` in another lab like this one, whose cards are opened with `profile`.
    pub fn again(&self, profile: Profile, body: impl FnOnce(&Self) -> Outcome) -> Outcome {
        Self::run(Row { profile, ..self.row }, body)
    }

    /// Runs `body` with two cards, even if this lab has one: a card's packets to itself meet no
    /// switch and no cable.
    pub fn apart(&self, body: impl FnOnce(&Self) -> Outcome) -> Outcome {
        if self.row.loopback {
            Self::run(Row { loopback: false, ..self.row }, body)
        } else {
            body(self)
        }
    }
}

impl Deref for Lab {
    type Target = Bed;

    fn deref(&self) -> &Bed {
        &self.bed
    }
}

impl Drop for Lab {
    /// A violation is the likely cause of a failed assertion.
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.cards.iter().flat_map(Card::take_violations).for_each(|it| eprintln!("{it}"));
        }
    }
}
