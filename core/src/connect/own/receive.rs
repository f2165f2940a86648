//! Finding the entry that a packet is for, and deciding what it means there.

use super::machine::{Io, Machine, Stage};
use super::messages::*;
use super::table::Index;
use crate::Path;
use crate::backend::manager::Purpose;
use crate::connect::Refusal;
use crate::mad::{Class, Method};

impl Machine {
    /// Takes a MAD. `from` is the way back to its sender.
    pub fn handle(&mut self, io: &mut Io<'_>, from: &Path, mad: &Bytes) {
        let head = Head(*mad);
        let is_known = (head.get(Head::BASE_VERSION), head.get(Head::VERSION)) == (1, VERSION);
        let (method, kind) = (head.get(Head::METHOD), head.get(Head::KIND));
        let is_message = method == Method::SEND && (Kind::REQ..=Kind::SIDR_REP).contains(&kind);
        let fits = match head.get(Head::CLASS) {
            Class::ADMINISTRATION if is_known && method.0 & ANSWER != 0 => {
                self.on_record(io, from, &head)
            }
            Class::CONNECTION
                if is_known && matches!(kind, Kind::REQ | Kind::SIDR_REQ) && is_message =>
            {
                return self.on_request(io, from, mad);
            }
            Class::CONNECTION if is_known && is_message => self.on_message(io, from, &head),
            _ => return self.counters.malformed += 1,
        };
        self.counters.stray += u64::from(fits.is_none());
    }

    /// The entry with that ID, if it talks to that port.
    fn addressee(&self, id: u32, from: &Path) -> Option<Index> {
        self.table.find(id).filter(|&index| self.table[index].talks_to(from))
    }

    fn on_record(&mut self, io: &Io<'_>, from: &Path, head: &Head) -> Option<()> {
        let index = self.addressee(head.get(Head::TRANSACTION) as u32, from)?;
        let entry = &self.table[index];
        let is_join = head.get(Head::METHOD) == Method::RESPONSE;
        match (head.get(Head::KIND), entry.purpose, entry.stage) {
            _ if entry.origin.is_ethernet => return None,
            (Kind::PATH_RECORD, _, Stage::Locating) => self.on_path(io, index, &PathRecord(head.0)),
            (Kind::MEMBER_RECORD, Purpose::Group, Stage::Asking) if is_join => {
                self.on_joined(io, index, &MemberRecord(head.0));
            }
            (Kind::MEMBER_RECORD, Purpose::Group, Stage::Closing) if !is_join => self.forget(index),
            _ => return None,
        }
        Some(())
    }

    /// The connection that a message names. One that abandons a REQ may not know our ID.
    fn connection(&self, from: &Path, head: &Head) -> Option<Index> {
        let (rej, sender) = (Rej(head.0), head.get(Head::SENDER));
        let abandons = head.get(Head::KIND) == Kind::REJ && rej.get(Rej::REASON) == Reason::TIMEOUT;
        let abandoned = abandons.then(|| self.by_request(rej.get(Rej::GUID), sender, from));
        let index =
            abandoned.flatten().or_else(|| self.addressee(head.get(Head::RECEIVER), from))?;
        let entry = &self.table[index];
        let is_peers = entry.remote_id.is_none_or(|id| id == sender);
        (entry.purpose == Purpose::Connection && is_peers).then_some(index)
    }

    fn on_message(&mut self, io: &mut Io<'_>, from: &Path, head: &Head) -> Option<()> {
        use Stage::*;
        let (kind, id) = (head.get(Head::KIND), head.get(Head::RECEIVER));
        if kind == Kind::SIDR_REP {
            let index = self.addressee(head.get(Head::SENDER), from)?;
            let entry = &self.table[index];
            let is_awaited = (entry.purpose, entry.stage) == (Purpose::Service, Asking);
            return is_awaited.then(|| self.on_sidr_rep(io, index, &SidrRep(head.0)));
        }
        if kind == Kind::DREQ {
            // Whatever has become of the connection, its sender waits for this.
            io.wire.send(from, &head.answer(Kind::DREP, id));
        }
        let found = self.connection(from, head).map(|it| (it, self.table[it].stage));
        let has_failed = |index| self.table[index].failure.is_some();
        if kind == Kind::REP && found.is_none_or(|(index, _)| has_failed(index)) {
            io.wire.send(
                from,
                &Rej::new(head.answer(Kind::REJ, id), Answered::REP, Reason::INVALID_ID).0,
            );
        }
        let (index, stage) = found?;
        let names_our_qp = || {
            let qp = self.table[index].qp.as_ref();
            qp.is_none_or(|it| it.qpn == Dreq(head.0).get(Dreq::RECEIVER_QPN))
        };
        match (kind, stage) {
            (Kind::MRA, Asking | Replied) => {
                self.wait_longer(io, index, Mra(head.0).get(Mra::TIME))
            }
            (Kind::REP, Asking) => self.on_rep(io, index, &Rep(head.0)),
            (Kind::REP, Open | Closing) if self.table[index].is_confirmed => {
                self.confirm(io, index)
            }
            (Kind::RTU, Replied) => self.open(io, index),
            (Kind::REJ, Asking) => self.on_refusal(io, index, &Rej(head.0)),
            (Kind::REJ, Offered | Taken | Replied) => {
                self.fail(io, index, Refusal::of_reason(Rej(head.0).get(Rej::REASON).0));
            }
            (Kind::DREQ, Replied | Open | Closing) if names_our_qp() => self.end(io, index),
            (Kind::REJ, Open | Closing) | (Kind::DREP, Closing) => self.end(io, index),
            // These have come twice.
            (Kind::MRA | Kind::RTU, Open) | (Kind::REP, Open | Closing) | (_, Over) => {}
            _ => return None,
        }
        Some(())
    }
}
