//! Fits a profile to a card: figures that the user did not set give way, and the others are refused.
//!
//! A family only plans for a given profile, and names the first figure that is too large. Figures
//! also compete, for keys and for context memory, so the limits are found by planning again.

use super::{Figure, Profile};
use crate::{Error, Result};

/// The counts of objects. A card with no room for one of them is of no use, unless that is SRQs.
const COUNTS: &[Figure] =
    &[Figure::Pds, Figure::Regions, Figure::Pages, Figure::Cqs, Figure::Qps, Figure::Srqs];

type Attempt<'a> = &'a mut dyn FnMut(&Profile) -> Result<()>;

impl Figure {
    fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|figure| figure.name() == name)
    }
}

impl Profile {
    /// What a refusal calls the room for all of a card's tables.
    pub(crate) const CONTEXT_MEMORY: &str = "context memory in MiB";

    /// What `plan` makes of this profile, once that has shrunk as far as it must.
    pub(crate) fn fit<T>(&self, plan: impl Fn(&Self) -> Result<T>) -> Result<T> {
        let mut planned = None;
        let attempt: Attempt<'_> = &mut |profile| plan(profile).map(|it| planned = Some(it));
        self.shrink(attempt).map_err(|error| self.explain(error, attempt))?;
        planned.ok_or(Error::Invalid("the profile has no plan"))
    }

    /// The same, where the plan is the profile itself.
    #[inline(never)]
    pub(crate) fn fitted(&self, check: &dyn Fn(&Self) -> Result<()>) -> Result<Self> {
        self.fit(|profile| check(profile).map(|()| *profile))
    }

    /// Lowers figures that were not set, until `attempt` succeeds.
    fn shrink(mut self, attempt: Attempt<'_>) -> Result<()> {
        loop {
            let outcome = attempt(&self);
            let Err(Error::ProfileTooLarge { what, limit, .. }) = outcome else { return outcome };
            let named = Figure::named(what);
            let smaller = match named.filter(|&figure| !self.is_set(figure)) {
                Some(figure)
                    if limit != 0 || figure == Figure::Srqs || !COUNTS.contains(&figure) =>
                {
                    self.with(figure, limit.min(self.get(figure)))
                }
                _ => self.halved(),
            };
            if Figure::ALL.iter().all(|&figure| smaller.get(figure) == self.get(figure)) {
                return outcome;
            }
            self = smaller;
        }
    }

    /// With half of each count that was not set, but no less than a small profile has.
    fn halved(mut self) -> Self {
        for &figure in COUNTS {
            let now = self.get(figure);
            if !self.is_set(figure) {
                self =
                    self.with(figure, (now / 2).max(const { &Self::small() }.get(figure)).min(now));
            }
        }
        self
    }

    /// If lowering one of the user's figures would do, the refusal names it and the most that works.
    /// Context memory is the sum of them all, and is refused as that.
    #[cold]
    fn explain(&self, error: Error, attempt: Attempt<'_>) -> Error {
        let Error::ProfileTooLarge { what, .. } = error else { return error };
        if what == Self::CONTEXT_MEMORY {
            return error;
        }
        let named = Figure::named(what).into_iter();
        for figure in named.chain(Figure::ALL).filter(|&figure| self.is_set(figure)) {
            let mut fits = |value| {
                let outcome = self.with(figure, value).shrink(attempt);
                !matches!(outcome, Err(Error::ProfileTooLarge { .. }))
            };
            if !fits(0) {
                continue;
            }
            let asked = self.get(figure);
            let (mut limit, mut refused) = (0, asked);
            while refused - limit > 1 {
                let middle = limit + (refused - limit) / 2;
                *(if fits(middle) { &mut limit } else { &mut refused }) = middle;
            }
            return Error::ProfileTooLarge { what: figure.name(), asked, limit };
        }
        error
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A card with `limit` of one figure.
    fn limited(figure: Figure, limit: u32) -> impl Fn(&Profile) -> Result<Profile> {
        move |it| Profile::within(figure.name(), it.get(figure), limit).map(|()| *it)
    }

    /// A card whose queue pairs and regions share 10,000 units of memory.
    fn shared(profile: &Profile) -> Result<(u32, u32)> {
        let needed = profile.qps.saturating_add(profile.regions);
        Profile::within("memory", needed, 10_000).map(|()| (profile.qps, profile.regions))
    }

    #[test]
    fn each_figure_that_was_not_set_shrinks_alone_to_its_limit() {
        for figure in Figure::ALL {
            let fitted = Profile::new().fit(limited(figure, 3));
            assert_eq!(fitted, Ok(Profile::new().with(figure, 3)), "{}", figure.name());
        }
    }

    #[test]
    fn a_figure_that_was_set_is_refused_even_at_its_default() {
        let refusal = Error::ProfileTooLarge { what: "srqs", asked: 1024, limit: 960 };
        assert_eq!(Profile::new().srqs(1024).fit(limited(Figure::Srqs, 960)), Err(refusal));
    }

    #[test]
    fn a_card_with_no_queue_pairs_is_refused_and_one_with_no_shared_queues_is_not() {
        assert!(Profile::new().fit(limited(Figure::Qps, 0)).is_err());
        assert_eq!(Profile::new().fit(limited(Figure::Srqs, 0)).map(|it| it.srqs), Ok(0));
    }

    #[test]
    fn figures_that_compete_give_way_to_one_that_was_set() {
        assert_eq!(Profile::new().fit(shared), Ok((2048, 4096)));
        assert_eq!(Profile::new().qps(9000).fit(shared), Ok((9000, 512)));
        assert_eq!(Profile::new().qps(9968).fit(shared), Ok((9968, 32)));
        let refusal = Error::ProfileTooLarge { what: "qps", asked: 9969, limit: 9968 };
        assert_eq!(Profile::new().pds(5).qps(9969).fit(shared), Err(refusal));
    }
}
