//! The commands for queue pairs.

use alloc::boxed::Box;

use bareverbs::Qpn;
use bareverbs::mthca::layout::*;

use super::context::{Kept, SEND_ATOMICS, SEND_READS, keep, restore};
use super::memory::Buffer;
use super::profile::check_pd;
use super::receive::ReceiveQueue;
use super::send::SendQueue;
use super::{Card, Hca, Qp, limits};
use crate::Rule;
use crate::families::hcr::command::Call;
use crate::families::hcr::keys::Asker;
use crate::families::hcr::layout::Path as KeptPath;
use crate::families::hcr::multicast::slots;
use crate::families::hcr::qp::merge;
use crate::families::hcr::{Chip, Outcome};
use crate::families::mellanox::states::Transition;
use crate::function::require;

/// Special queue pairs come in twos, one for each port that a card can have.
const PORTS: u32 = 2;

/// What a queue pair has from its creation on. No source says which transition takes which of
/// these, and Linux gives them all to each; so must any driver.
fn fixed(context: &QpContext) -> [(&'static str, u32); 9] {
    use QpContext as C;
    [
        ("service", context.get(C::SERVICE).0.into()),
        ("doorbell page", context.get(C::UAR)),
        ("protection domain", context.get(C::PD)),
        ("buffer's key", context.get(C::WQE_LKEY).0),
        ("send CQ", context.get(C::SEND_CQN)),
        ("receive CQ", context.get(C::RECEIVE_CQN)),
        ("RDB address", context.get(C::RDB_ADDRESS)),
        ("signalling of sends", context.get(C::SIGNAL_SENDS).into()),
        ("signalling of receives", context.get(C::SIGNAL_RECEIVES).into()),
    ]
}

/// The members of a multicast entry, which end at the first that is not marked.
pub(super) fn members(entry: &[u8]) -> impl Iterator<Item = MulticastMember> {
    slots(entry).take_while(|member| member.get(MulticastMember::VALID))
}

fn check_port(chip: &mut Chip, qpn: Qpn, path: Path) -> Result<(), Rule> {
    let port = path.get(Path::PORT).into();
    require!(chip, (1..=PORTS).contains(&port), BadParameter, "QP {qpn} has port {port}");
    Ok(())
}

impl Hca {
    /// `CONF_SPECIAL_QP`.
    pub(super) fn place_special_qps(&mut self, call: &mut Call) -> Outcome {
        let (chip, table, first) = (&mut self.chip, &self.profile.qps[0], call.modifier);
        let Some(place) = self.objects.special_qps.get_mut(usize::from(call.variant)) else {
            return call.unknown(&mut chip.function);
        };
        let inside = first == 0 || (table.reserved..table.count).contains(&first);
        require!(chip, first.is_multiple_of(PORTS), Misaligned, "special QPs from {first}");
        require!(chip, inside, BadNumber, "special QPs from {first}");
        *place = (first != 0).then_some(first);
        Ok(())
    }

    pub(super) fn is_qp0(&self, qpn: Qpn) -> bool {
        self.objects.special_qps[usize::from(SPECIAL_QP0)] == Some(qpn.0 - qpn.0 % PORTS)
    }

    /// Checks the entries that remember a peer's reads and atomics.
    fn check_rdb(&mut self, context: &QpContext, log_depth: u8) -> Result<(), Rule> {
        let (base, size) = (self.profile.own.rdb_base, (RDB_ENTRY as u64) << log_depth);
        let address = base & !u64::from(u32::MAX) | u64::from(context.get(QpContext::RDB_ADDRESS));
        require!(
            self.chip,
            address.is_multiple_of(size),
            Misaligned,
            "2^{log_depth} RDB entries at {address:#x}"
        );
        self.profile.check_open_ended(
            &mut self.chip,
            ("RDB", base),
            address..address.saturating_add(size),
        )
    }

    fn new_qp(&mut self, given: &QpContext, mut context: Kept) -> Result<Qp, Rule> {
        use QpContext as C;
        let (chip, qpn, pd) = (&mut self.chip, given.get(C::QPN), given.get(C::PD));
        let srqn = given.get(C::HAS_SRQ).then(|| given.get(C::SRQN).0);
        check_pd(chip, pd)?;
        check_port(chip, qpn, given.get(C::PRIMARY_PATH))?;
        self.profile.check_uar(chip, given.get(C::UAR))?;
        require!(
            chip,
            given.get(C::SERVICE) != ServiceType::XRC,
            BadParameter,
            "this card has no XRC"
        );
        require!(
            chip,
            given.get(C::SIGNAL_RECEIVES),
            BadParameter,
            "QP {qpn} does not signal its receives"
        );
        for (own, kept) in [(C::SEND_CQN, Kept::SEND_CQN), (C::RECEIVE_CQN, Kept::RECEIVE_CQN)] {
            let (cqn, index) = (given.get(own), self.profile.cqs[0].index(given.get(own)));
            let found = self.objects.cqs.get(&index).map(|cq| cq.context.get(CqContext::CQN));
            require!(chip, found == Some(cqn), ObjectState, "QP {qpn} names no CQ: {cqn}");
            context.set(kept, index);
        }
        self.check_rdb(given, 0)?;
        let start = u64::from(given.get(C::WQE_BASE_HIGH)) << 32;
        let buffer = Buffer { lkey: given.get(C::WQE_LKEY), pd, start };
        Ok(Qp {
            context: Box::new(context),
            asker: Asker { pd, qpn },
            send: Some(SendQueue::new(self, given, buffer)?),
            receive: srqn.is_none().then(|| ReceiveQueue::new(self, given, buffer)).transpose()?,
            srqn,
        })
    }

    pub(super) fn change_qp(
        &mut self,
        qp: &Qp,
        call: &mut Call,
        transition: &Transition,
    ) -> Outcome<Kept> {
        use OptionalMask as M;
        let (chip, qpn) = (&mut self.chip, call.qpn());
        let mailbox: QpMailbox = call.load(&mut chip.function)?;
        let (given, named) = (mailbox.get(QpMailbox::CONTEXT), mailbox.get(QpMailbox::OPTIONAL));
        let first = qp.send.as_ref().map_or(given, |queue| *queue.given);
        for ((name, old), (_, new)) in fixed(&first).into_iter().zip(fixed(&given)) {
            require!(
                chip,
                old == new,
                BadParameter,
                "the {name} of QP {qpn} was {old}, and is now {new}"
            );
        }
        for (attribute, path) in
            [(M::PORT, QpContext::PRIMARY_PATH), (M::ALTERNATE_PATH, QpContext::ALTERNATE_PATH)]
        {
            named.get(attribute).then(|| check_port(chip, qpn, given.get(path))).transpose()?;
        }
        // The kept layout has port and service level in one attribute, and one count of RNR retries.
        let takes = transition.takes(named.with(M::RNR_RETRY, named.get(M::PRIMARY_RNR_RETRY)));
        let mut new = keep(&given);
        let mut path = new.get(Kept::PRIMARY_PATH);
        for (attribute, field) in [(M::PORT, KeptPath::PORT_INDEX), (M::PRIMARY_PATH, KeptPath::SL)]
        {
            if !takes.get(attribute) {
                path.set(field, qp.context.get(Kept::PRIMARY_PATH).get(field));
            }
        }
        new.set(Kept::PRIMARY_PATH, path);
        let mut context = merge(*qp.context, &new, transition, takes.with(M::SCHEDULE_QUEUE, true));
        if takes.get(M::INITIATOR_DEPTH) {
            [SEND_READS, SEND_ATOMICS]
                .into_iter()
                .for_each(|flag| context.set(flag, new.get(flag)));
        }
        let mtu = context.get(Kept::MTU);
        require!(chip, mtu <= limits::MAX_MTU.code(), BadParameter, "QP {qpn} has MTU code {mtu}");
        self.check_rdb(&given, context.get(Kept::LOG_RESPONDER_DEPTH))?;
        Ok(context)
    }
}

impl Card {
    /// `RST2INIT_QP`.
    pub(super) fn start_qp(&mut self, call: &mut Call) -> Outcome {
        let (mailbox, qpn) = (call.load::<QpMailbox>(&mut self.hca.chip.function)?, call.qpn());
        let given = mailbox.get(QpMailbox::CONTEXT).with(QpContext::QPN, qpn);
        self.create_qp(qpn, keep(&given), |hca, context| hca.new_qp(&given, context))
    }

    /// `TO_RST_QP`.
    pub(super) fn reset_qp(&mut self, call: &mut Call) -> Outcome {
        match call.variant {
            RESET_WITH_OUTPUT => self.query_qp(call)?,
            RESET_WITHOUT_MAILBOX => {}
            _ => return call.unknown(&mut self.hca.chip.function),
        }
        self.execute_common(call)
    }

    pub(super) fn query_qp(&mut self, call: &mut Call) -> Outcome {
        let live = self.inspect_qp(call.qpn()).and_then(|(qp, kept)| {
            let send = qp.send.as_ref()?;
            let mut context = restore(*send.given, &kept);
            if self.hca.profile.variant() == Variant::Arbel {
                context.set(
                    QpContext::SQ_COUNTER,
                    send.index(send.chain.issued - send.chain.waiting()),
                );
            }
            if let Some(ReceiveQueue::Arbel(queue)) = &qp.receive {
                context.set(QpContext::RQ_COUNTER, queue.taken);
            }
            Some(context)
        });
        let reply = QpMailbox::ZERO.with(QpMailbox::CONTEXT, live.unwrap_or(QpContext::ZERO));
        call.reply(&mut self.hca.chip.function, reply)
    }
}
