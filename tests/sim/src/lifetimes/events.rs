//! Asynchronous events, each of which must name the object that caused it.

use bareverbs::{Event, QpEvent};

use super::Server;
use super::links::State;
use super::receives::SharedQueue;
use crate::faults::Wrecked;
use crate::memory::Memory;
use crate::queues::{Kind, Shared};
use crate::say;

impl<L: Memory> Server<'_, L> {
    pub(super) fn set_srq_limit(&mut self) -> Result<(), Wrecked> {
        let Some(id) = self.some_srq() else { return Ok(()) };
        say!(self, "SRQ {id}: set its limit");
        let shared = self.srqs.get_mut(&id).unwrap();
        let limit = shared.depth as u32;
        self.weather.attempt(self.counts, || match shared.srq.as_ref().unwrap() {
            Shared::Rc(srq) => srq.set_limit(limit),
            Shared::Xrc(srq, _) => srq.set_limit(limit),
            _ => unreachable!("a client's connections are reliable"),
        })?;
        shared.limits += 1;
        Ok(())
    }

    /// Each event names a live object, which has had a cause for it.
    pub(super) fn take_events(&mut self) -> Result<(), Wrecked> {
        let mut has_overflowed = false;
        while let Some(event) = self.device().next_event().unwrap() {
            say!(self, "  {event:?}");
            match event {
                Event::Qp(qpn, what) => {
                    let link = self.links.values_mut().find(|it| it.qpn == qpn);
                    let link = link.unwrap_or_else(|| panic!("{what:?} names a QP that has gone"));
                    let cause = link.causes.iter().position(|&cause| cause == what);
                    let cause =
                        cause.unwrap_or_else(|| panic!("{what:?} names a QP with no cause"));
                    link.causes.remove(cause);
                }
                Event::SrqLimit(number) => {
                    // Only its QPs keep an SRQ without a handle alive, and XRC receivers do not.
                    let is_live =
                        |it: &&mut SharedQueue<L>| it.srq.is_some() || it.kind != Kind::Xrc;
                    let srq = self.srqs.values_mut().filter(is_live).find(|it| it.number == number);
                    let srq = srq.expect("an event names an SRQ that has gone");
                    srq.limits = srq.limits.checked_sub(1).expect("an SRQ with no limit met it");
                }
                Event::Overflow => has_overflowed = true,
                Event::Port(..) => continue,
                _ => panic!("{event:?} with no cause"),
            }
            self.counts.add("causes of events checked", 1);
        }
        for link in self.links.values_mut() {
            let is_lost =
                link.causes.extract_if(.., |it| *it == QpEvent::AccessViolation).count() != 0;
            assert!(!is_lost || has_overflowed || link.state == State::Reset, "an event is lost");
        }
        Ok(())
    }
}
