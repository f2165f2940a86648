//! The state machine of InfiniBand's verbs: which steps exist, and what each may set.

use crate::types::Attribute::{self, *};
use crate::types::Service;
use crate::{DeviceInfo, Error, Features, QpAttributes, QpState, Quantity, Result};

const fn set<const N: usize>(attributes: [Attribute; N]) -> u32 {
    let (mut bits, mut index) = (0, 0);
    while index < N {
        bits |= attributes[index].bit();
        index += 1;
    }
    bits
}

/// The attributes that mean something to a transport. Each step's sets are cut down to these.
fn meaningful(service: Service) -> u32 {
    const ALL: u32 = set([Port, PkeyIndex, SendPsn, NotifyDrained]);
    const CONNECTED: u32 =
        ALL | set([Access, Path, Mtu, RemoteQpn, RecvPsn, AlternatePath, Migration]);
    const REQUESTER: u32 = set([Timeout, Retries, RnrRetries, ReadsOut]);
    const RESPONDER: u32 = set([ReadsIn, RnrTimer]);
    match service {
        Service::Datagram => ALL | Qkey.bit(),
        Service::Unreliable => CONNECTED,
        Service::Reliable => CONNECTED | REQUESTER | RESPONDER,
        Service::XrcSend => CONNECTED | REQUESTER,
        Service::XrcReceive => CONNECTED | RESPONDER | Timeout.bit(),
    }
}

/// The attributes that a step needs and those that it may also set, or `None` for no such step.
pub(super) fn rule(service: Service, from: QpState, to: QpState) -> Option<(u32, u32)> {
    use QpState::*;
    const INITIAL: u32 = set([Port, PkeyIndex, Access, Qkey]);
    const WHILE_SENDING: u32 = set([Access, Qkey, AlternatePath, Migration, RnrTimer]);
    const SENDING: u32 = set([Timeout, Retries, RnrRetries, ReadsOut]);
    let reliable = !matches!(service, Service::Unreliable | Service::Datagram);
    let (needed, optional) = match (from, to) {
        (_, Reset) => (0, 0),
        (Reset, Init) => (INITIAL, 0),
        (Reset, _) => return None,
        (_, Error) => (0, 0),
        (Init, Init) => (0, INITIAL),
        (Init, ReadyToReceive) => (
            set([Path, Mtu, RemoteQpn, RecvPsn, ReadsIn, RnrTimer]),
            set([PkeyIndex, Access, Qkey, AlternatePath]),
        ),
        (ReadyToReceive, ReadyToSend) => (SENDING | SendPsn.bit(), WHILE_SENDING),
        (ReadyToSend | SendDrained, ReadyToSend) => (0, WHILE_SENDING),
        (ReadyToSend, SendDrained) => (0, NotifyDrained.bit()),
        (SendDrained, SendDrained) => {
            let port = if reliable { Port.bit() } else { 0 };
            (0, WHILE_SENDING | SENDING | set([Path, PkeyIndex, ReadsIn]) | port)
        }
        (SendError, ReadyToSend) if !reliable => (0, set([Access, Qkey])),
        _ => return None,
    };
    Some((needed & meaningful(service), optional & meaningful(service)))
}

/// Refuses a step that does not exist, and names an attribute that is missing or wrong.
pub(super) fn check(
    info: &DeviceInfo,
    service: Service,
    (from, to): (QpState, QpState),
    changes: &QpAttributes,
) -> Result<()> {
    let (needed, optional) =
        rule(service, from, to).ok_or(Error::IllegalTransition { from, to })?;
    let given = changes.given();
    if let Some(attribute) = Attribute::first_of(needed & !given) {
        return Err(Error::MissingAttribute { attribute, from, to });
    }
    if let Some(attribute) = Attribute::first_of(given & !(needed | optional)) {
        return Err(Error::UnexpectedAttribute { attribute, from, to });
    }
    if to == QpState::SendDrained {
        info.features.require(Features::SEND_DRAIN)?;
    }
    if given & set([AlternatePath, Migration]) != 0 {
        info.features.require(Features::PATH_MIGRATION)?;
    }
    check_values(info, changes)
}

fn check_values(info: &DeviceInfo, changes: &QpAttributes) -> Result<()> {
    const NUMBER: u32 = 0xff_ffff;
    let small = |value: Option<u8>| value.map(u32::from);
    let ranges = [
        (RemoteQpn, changes.remote_qpn.map(|qpn| qpn.0), NUMBER),
        (RecvPsn, changes.recv_psn.map(|psn| psn.0), NUMBER),
        (SendPsn, changes.send_psn.map(|psn| psn.0), NUMBER),
        (ReadsIn, small(changes.reads_in), info.limits.reads_in.into()),
        (ReadsOut, small(changes.reads_out), info.limits.reads_out.into()),
        (RnrTimer, small(changes.rnr_timer), 31),
        (Timeout, small(changes.timeout), 31),
        (AlternatePath, small(changes.alternate_path.map(|path| path.timeout)), 31),
        (Retries, small(changes.retries), 7),
        (RnrRetries, small(changes.rnr_retries), 7),
    ];
    for &(attribute, value, limit) in &ranges {
        if let Some(asked) = value.filter(|&value| value > limit) {
            return Err(Error::AttributeTooLarge { attribute, asked, limit });
        }
    }
    if let Some(port) = changes.port {
        Quantity::Port.within(port, 1, info.ports)?;
    }
    Ok(())
}
