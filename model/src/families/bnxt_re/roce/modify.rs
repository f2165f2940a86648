//! A queue pair's settings, and the rules for changing them.

use bareverbs::layout::Field;
use bareverbs::{Mtu, Qpn};

use super::Cause;
use super::qp::{Health, Qp, missing};
use crate::Rule;
use crate::families::bnxt_re::layout::{QpChanges as C, *};
use crate::families::bnxt_re::{Card, Outcome, PORT, Refusal, limits};
use crate::function::{Function, require, violation};
use crate::transport::{Attributes, Path, QpError, State};
use crate::wire::DEFAULT_PKEY;

type Change = Field<C, bool>;

/// What firmware needs in order to receive, and on a connection besides.
const TO_RECEIVE: &[Change] = &[C::SGID_INDEX, C::PATH_MTU];
const TO_CONNECT: &[Change] =
    &[C::DGID, C::DMAC, C::DESTINATION_QPN, C::RECEIVE_PSN, C::INCOMING_READS, C::MIN_RNR_TIMER];
/// What it needs in order to send, and on a connection besides.
const TO_SEND: &[Change] = &[C::SEND_PSN];
const TO_RESEND: &[Change] = &[C::TIMEOUT, C::RETRY_COUNT, C::RNR_RETRY, C::OUTGOING_READS];
/// What it refuses on the way to RTS, besides all that it needed in order to receive.
const FIXED_IN_RTR: &[Change] = &[C::PKEY, C::FLOW_LABEL, C::HOP_LIMIT, C::TRAFFIC_CLASS];

/// Every field as the commands so far have left it.
#[derive(Clone, Copy)]
pub(super) struct Settings(ModifyQp);

impl Default for Settings {
    fn default() -> Self {
        Self(ModifyQp::ZERO)
    }
}

impl Settings {
    fn merged(mut self, command: &ModifyQp) -> Self {
        macro_rules! take {
            ($($change:ident => $($field:ident),+;)*) => {$(
                if command.get(ModifyQp::CHANGES).get(C::$change) {
                    $(self.0.set(ModifyQp::$field, command.get(ModifyQp::$field));)+
                }
            )*};
        }
        take! {
            NOTIFY_DRAINED => NOTIFY_DRAINED;
            ACCESS => ACCESS;
            PKEY => PKEY;
            QKEY => QKEY;
            DGID => DGID, NETWORK;
            FLOW_LABEL => FLOW_LABEL;
            SGID_INDEX => SGID_INDEX;
            HOP_LIMIT => HOP_LIMIT;
            TRAFFIC_CLASS => TRAFFIC_CLASS;
            DMAC => DMAC;
            PATH_MTU => PATH_MTU;
            TIMEOUT => TIMEOUT;
            RETRY_COUNT => RETRY_COUNT;
            RNR_RETRY => RNR_RETRY;
            MIN_RNR_TIMER => MIN_RNR_TIMER;
            RECEIVE_PSN => RECEIVE_PSN;
            SEND_PSN => SEND_PSN;
            OUTGOING_READS => OUTGOING_READ_ENTRIES;
            INCOMING_READS => INCOMING_READ_ENTRIES;
            DESTINATION_QPN => DESTINATION_QPN;
        }
        self
    }

    #[inline]
    pub(super) fn mtu(&self) -> Mtu {
        self.0.get(ModifyQp::PATH_MTU).mtu().unwrap_or(Mtu::B256)
    }

    fn path(&self) -> CreateAh {
        use {CreateAh as A, ModifyQp as M};
        A::ZERO
            .with(A::DGID, self.0.get(M::DGID))
            .with(A::NETWORK, self.0.get(M::NETWORK))
            .with(A::HOP_LIMIT, self.0.get(M::HOP_LIMIT))
            .with(A::SGID_INDEX, self.0.get(M::SGID_INDEX))
            .with(A::FLOW_LABEL, self.0.get(M::FLOW_LABEL))
            .with(A::DMAC, self.0.get(M::DMAC))
            .with(A::TRAFFIC_CLASS, self.0.get(M::TRAFFIC_CLASS))
    }

    /// How many reads and atomics it can have outstanding, and how many it can serve.
    fn reads(&self) -> (u8, u8) {
        let outgoing = self.0.get(ModifyQp::OUTGOING_READ_ENTRIES).saturating_sub(1);
        (outgoing, (self.0.get(ModifyQp::INCOMING_READ_ENTRIES) / 2).saturating_sub(1))
    }

    /// All but the address.
    fn attributes(&self, qp: &Qp) -> Attributes {
        use ModifyQp as M;
        let (access, (max_reads_out, max_reads_in)) = (self.0.get(M::ACCESS), self.reads());
        Attributes {
            path: Path { port: PORT, ack_timeout: self.0.get(M::TIMEOUT), ..Path::default() },
            mtu: self.mtu(),
            max_message: limits::MAX_MESSAGE,
            remote_qpn: self.0.get(M::DESTINATION_QPN),
            send_psn: self.0.get(M::SEND_PSN),
            recv_psn: self.0.get(M::RECEIVE_PSN),
            qkey: self.0.get(M::QKEY),
            remote_read: access.get(QpAccess::REMOTE_READ),
            remote_write: access.get(QpAccess::REMOTE_WRITE),
            remote_atomic: access.get(QpAccess::REMOTE_ATOMIC),
            max_reads_out,
            max_reads_in,
            retry_count: self.0.get(M::RETRY_COUNT),
            rnr_retry: self.0.get(M::RNR_RETRY),
            min_rnr_timer: self.0.get(M::MIN_RNR_TIMER),
            shared_receives: qp.srq().is_some(),
            ..Attributes::default()
        }
    }
}

const STATES: [(QpState, State); 7] = [
    (QpState::RESET, State::Reset),
    (QpState::INIT, State::Init),
    (QpState::RTR, State::Rtr),
    (QpState::RTS, State::Rts),
    (QpState::SQ_DRAINED, State::Sqd),
    (QpState::SQ_DRAINED, State::Draining),
    (QpState::ERROR, State::Error),
];

/// Checks the values that a command gives, and those that its transition needs.
fn check(
    function: &mut Function,
    qp: &Qp,
    (from, to): (State, State),
    (changes, settings): (C, &Settings),
) -> Result<(), Rule> {
    use ModifyQp as M;
    let (qpn, reliable) = (qp.qpn, qp.is_reliable());
    let (pkey, mtu) = (settings.0.get(M::PKEY), settings.0.get(M::PATH_MTU));
    require!(
        function,
        !changes.get(C::PKEY) || pkey == DEFAULT_PKEY,
        BadParameter,
        "P_Key {pkey:#x}"
    );
    require!(function, mtu.mtu().is_some(), BadParameter, "QP {qpn} has {mtu:?}");
    require!(function, changes.get(C::SIZES) == 0, BadParameter, "QP {qpn} cannot be resized");

    let (outgoing, incoming) = settings.reads();
    let most = limits::MAX_READS;
    require!(
        function,
        outgoing <= most,
        BadParameter,
        "QP {qpn} has {outgoing} reads, over {most}"
    );
    let (needed, (reads, area, entries)) = match (from, to) {
        (State::Init, State::Rtr) => (
            [TO_RECEIVE, TO_CONNECT],
            (incoming, CreateQp::INCOMING_READS_ADDRESS, incoming_read_entries(incoming)),
        ),
        (State::Rtr, State::Rts) => (
            [TO_SEND, TO_RESEND],
            (outgoing, CreateQp::OUTGOING_READS_ADDRESS, outgoing_read_entries(outgoing)),
        ),
        _ => return Ok(()),
    };
    let mut needed = needed[..1 + usize::from(reliable)].iter().copied().flatten();
    let whole = needed.all(|&change| changes.get(change));
    require!(function, whole, BadParameter, "QP {qpn} needs more than {changes:?} for {to:?}");
    let mut fixed = [TO_RECEIVE, TO_CONNECT, FIXED_IN_RTR].into_iter().flatten();
    let allowed = to != State::Rts || !fixed.any(|&change| changes.get(change));
    require!(function, allowed, BadParameter, "QP {qpn} may not change all of {changes:?} for RTS");
    if reliable {
        let receives = settings.0.get(M::ACCESS).get(QpAccess::LOCAL_WRITE);
        require!(function, receives, BadParameter, "QP {qpn} lacks local write access");
        let sized = (1..=most).contains(&reads);
        require!(
            function,
            sized,
            BadParameter,
            "QP {qpn} has room for {reads} reads, not 1 to {most}"
        );
        // The card owns this area, so whatever else the driver keeps there is lost.
        let area = qp.creation.get(area);
        for entry in [0, usize::from(entries) - 1] {
            function.write(
                area.wrapping_add((entry * READ_ENTRY_SIZE) as u64),
                &[0; READ_ENTRY_SIZE],
            )?;
        }
    }
    Ok(())
}

impl Card {
    pub(super) fn modify_qp(&mut self, command: &ModifyQp) -> Outcome<u32> {
        let (chip, qpn, changes) =
            (&mut self.chip, command.get(ModifyQp::QPN), command.get(ModifyQp::CHANGES));
        let found = self.engine.state(qpn).zip(self.engine.front(qpn));
        let (from, qp) = found.ok_or_else(|| missing(&mut chip.function, qpn))?;
        let wanted = command.get(ModifyQp::STATE);
        let to = match STATES.iter().find(|&&(code, _)| code == wanted) {
            _ if !changes.get(C::STATE) => from,
            Some(&(_, state)) => state,
            None => {
                return Err(
                    violation!(chip.function, BadParameter, "QP {qpn} to {wanted:?}").into()
                );
            }
        };
        if to == State::Error {
            self.fail_qp(qpn, Cause::ASKED);
            return Ok(qpn.0);
        }
        let settings =
            if to == State::Reset { Settings::default() } else { qp.settings.merged(command) };
        check(&mut chip.function, qp, (from, to), (changes, &settings))?;
        let mut attributes = settings.attributes(qp);
        if qp.is_reliable() && !matches!(to, State::Reset | State::Init) {
            if changes.get(C::SGID_INDEX) {
                chip.check_source(&settings.path())?;
            }
            attributes.path.address =
                chip.state.roce.address(&settings.path()).ok_or(Refusal::Failed)?;
        }
        match self.engine.modify(qpn, to, &attributes) {
            Ok(()) => {}
            // It may have failed or begun to drain only just now, or have been asked for no change.
            Err(QpError::Transition { from, to })
                if from == to || matches!(from, State::Error | State::Draining) =>
            {
                return Err(Refusal::Failed);
            }
            Err(why) => {
                return Err(violation!(chip.function, ObjectState, "QP {qpn}: {why:?}").into());
            }
        }
        let qp = self.engine.front_mut(qpn).ok_or(Refusal::Failed)?;
        *qp.settings = settings;
        match (from, to) {
            (_, State::Reset) => {
                chip.return_shared_receive(qp);
                qp.send.restart();
                qp.receives.restart();
                (qp.health, qp.held) = (Health::Sound, None);
            }
            (State::Rtr, State::Rts) => qp.send.start_at(attributes.send_psn),
            _ => {}
        }
        Ok(qpn.0)
    }

    pub(super) fn query_qp(&mut self, qpn: Qpn) -> Result<QpAnswer, Rule> {
        use {CreateQp as Q, ModifyQp as M, QpAnswer as A};
        let (mac, state) = (self.only_port().mac(), self.engine.state(qpn));
        let found = self.engine.attributes(qpn).zip(self.engine.front(qpn));
        let (now, qp) = found.ok_or_else(|| missing(&mut self.chip.function, qpn))?;
        let code = STATES.iter().find(|&&(_, known)| Some(known) == state);
        let mut answer = A::ZERO
            .with(A::QPN, qpn)
            .with(A::STATE, code.map_or(QpState::SQ_ERROR, |&(code, _)| code))
            .with(A::SEND_PSN, now.send_psn)
            .with(A::RECEIVE_PSN, now.recv_psn)
            .with(A::SEND_ENTRIES, qp.creation.get(Q::SEND_ENTRIES))
            .with(A::RECEIVE_ENTRIES, qp.creation.get(Q::RECEIVE_ENTRIES))
            .with(A::SEND_SGES, qp.creation.get(Q::SEND_SGES).into())
            .with(A::RECEIVE_SGES, qp.creation.get(Q::RECEIVE_SGES).into())
            .with(A::MAX_INLINE, FIXED_MAX_INLINE as u32)
            .with(A::SMAC, mac);
        macro_rules! copy {
            ($($field:ident),*) => {$(answer.set(A::$field, qp.settings.0.get(M::$field));)*};
        }
        copy!(NOTIFY_DRAINED, ACCESS, PKEY, QKEY, DGID, FLOW_LABEL, SGID_INDEX, HOP_LIMIT, DMAC);
        copy!(TRAFFIC_CLASS, PATH_MTU, TIMEOUT, RETRY_COUNT, RNR_RETRY, MIN_RNR_TIMER);
        copy!(OUTGOING_READ_ENTRIES, INCOMING_READ_ENTRIES, DESTINATION_QPN);
        Ok(answer)
    }
}
