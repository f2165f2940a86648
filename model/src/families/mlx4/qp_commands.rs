//! The commands for queue pairs.

use bareverbs::layout::Layout;

use super::{Card, Hca, Qp, limits};
use crate::families::hcr::command::Call;
use crate::families::hcr::layout::*;
use crate::families::hcr::qp::{carries_frames, merge};
use crate::families::hcr::{Outcome, multicast};
use crate::families::mellanox::states::Transition;
use crate::function::require;

/// The operation modifier of `WRITE_MCG` for those who take the frames that no entry steers.
const WRITE_DEFAULT_MEMBERS: u8 = 1;

/// The members that a multicast entry counts.
pub(super) fn members(entry: &[u8]) -> impl Iterator<Item = MulticastMember> {
    multicast::slots(entry).take(member_count(entry))
}

fn member_count(entry: &[u8]) -> usize {
    MulticastEntry::read_from(entry).map_or(0, |head| head.get(MulticastEntry::MEMBERS) as usize)
}

impl Card {
    /// `CONF_SPECIAL_QP`.
    pub(super) fn place_special_qps(&mut self, base: u32) -> Outcome {
        let (chip, table) = (&mut self.hca.chip, &self.hca.profile.qps[0]);
        let inside = (table.reserved..=table.count - SPECIAL_QP_ALIGN).contains(&base);
        require!(
            chip,
            base.is_multiple_of(SPECIAL_QP_ALIGN),
            Misaligned,
            "special QPs from {base}"
        );
        require!(chip, base == 0 || inside, BadNumber, "special QPs from {base}");
        self.hca.objects.special_qps = [base, base + 2].map(|first| (base != 0).then_some(first));
        Ok(())
    }

    /// `RST2INIT_QP`.
    pub(super) fn start_qp(&mut self, call: &mut Call) -> Outcome {
        let (mailbox, qpn) = (call.load::<QpMailbox>(&mut self.hca.chip.function)?, call.qpn());
        let context = mailbox.get(QpMailbox::CONTEXT).with(QpContext::QPN, qpn);
        self.hca.objects.own.ethernet.note_spreading(qpn, &context);
        self.create_qp(qpn, context, |hca, context| {
            Qp::new(&mut hca.chip, &hca.profile, qpn, context)
        })
    }

    pub(super) fn query_qp(&mut self, call: &mut Call) -> Outcome {
        use QpContext as C;
        let context = self.inspect_qp(call.qpn()).map_or(C::ZERO, |(qp, context)| {
            let sent = qp.send.as_ref().map_or(0, |queue| queue.fetched);
            let received = qp.receive.as_ref().map_or(0, |queue| queue.taken);
            context.with(C::SQ_COUNTER, sent).with(C::RQ_COUNTER, received)
        });
        call.reply(&mut self.hca.chip.function, QpMailbox::ZERO.with(QpMailbox::CONTEXT, context))
    }

    /// `WRITE_MCG`.
    pub(super) fn write_group(&mut self, call: &mut Call) -> Outcome {
        if call.variant == WRITE_DEFAULT_MEMBERS {
            return self.set_promiscuous(call);
        }
        let Hca { chip, profile, .. } = &mut self.hca;
        // The largest entry holds fewer members than the card says that a group can have.
        let counted = |entry: &[u8]| (member_count(entry), multicast::slots(entry).count());
        for member in members(profile.multicast.write_command(chip, call, counted)?) {
            let blocked = member.get(MulticastMember::BLOCK_LOOPBACK);
            self.engine.set_block_multicast_loopback(member.get(MulticastMember::QPN), blocked);
        }
        Ok(())
    }
}

impl Hca {
    pub(super) fn change_qp(
        &mut self,
        qp: &Qp,
        call: &mut Call,
        transition: &Transition,
    ) -> Outcome<QpContext> {
        let (mailbox, qpn) = (call.load::<QpMailbox>(&mut self.chip.function)?, call.qpn());
        let given = mailbox.get(QpMailbox::CONTEXT);
        let context = merge(*qp.context, &given, transition, mailbox.get(QpMailbox::OPTIONAL));
        let (depth, most) =
            (context.get(QpContext::LOG_RESPONDER_DEPTH), self.profile.own.log_responder_depth);
        require!(
            self.chip,
            depth <= most,
            BadParameter,
            "QP {qpn} serves 2^{depth} reads, with RDMARC for 2^{most}"
        );
        let log = context.get(QpContext::LOG_MAX_MESSAGE);
        let fits = log <= limits::LOG_MAX_MESSAGE || carries_frames(&context);
        require!(self.chip, fits, BadParameter, "QP {qpn} allows messages of 2^{log} bytes");
        Ok(context)
    }
}
