//! Modifying and querying a queue pair.

use std::ffi::c_int;

use bareverbs::{Access, AlternatePath, Migration, Mtu, Psn, QpAttributes, QpState, Qpn};

use super::Qp;
use super::queues::{Control, with_control};
use crate::abi::*;
use crate::call::{Fault, Result, errno, explain, give, given, only, require};
use crate::object::{Handle, Object};
use crate::process::lock;

/// In the order of C's numbers.
const MIGRATIONS: [Migration; 3] = [Migration::Migrated, Migration::Rearm, Migration::Armed];

fn changes(it: &ibv_qp_attr, mask: u32) -> Result<QpAttributes> {
    let (mut changes, has) = (QpAttributes::new(), |bit| mask & bit != 0);
    // Linux cuts sequence numbers to size (`_ib_modify_qp`).
    let psn = |number| Psn(number & 0xff_ffff);
    let unknown = |what: &str, number: u32| Fault::invalid(format!("{number} is no {what}"));
    let mtu = || {
        u8::try_from(it.path_mtu)
            .ok()
            .and_then(Mtu::from_code)
            .ok_or_else(|| unknown("MTU", it.path_mtu))
    };
    let migration = || {
        MIGRATIONS
            .get(it.path_mig_state as usize)
            .copied()
            .ok_or_else(|| unknown("migration state", it.path_mig_state))
    };
    changes.notify_drained = has(IBV_QP_EN_SQD_ASYNC_NOTIFY).then_some(it.en_sqd_async_notify != 0);
    changes.access = has(IBV_QP_ACCESS_FLAGS)
        .then(|| Access::from_bits_retain(it.qp_access_flags) & Access::REMOTE);
    changes.path = has(IBV_QP_AV).then(|| (&it.ah_attr).into());
    changes.mtu = has(IBV_QP_PATH_MTU).then(mtu).transpose()?;
    changes.migration = has(IBV_QP_PATH_MIG_STATE).then(migration).transpose()?;
    changes.alternate_path = has(IBV_QP_ALT_PATH)
        .then(|| AlternatePath::new((&it.alt_ah_attr).into(), it.alt_pkey_index, it.alt_timeout));
    changes.recv_psn = has(IBV_QP_RQ_PSN).then(|| psn(it.rq_psn));
    changes.send_psn = has(IBV_QP_SQ_PSN).then(|| psn(it.sq_psn));
    changes.remote_qpn = has(IBV_QP_DEST_QPN).then_some(Qpn(it.dest_qp_num));
    macro_rules! copy {
        ($($ours:ident = $theirs:ident if $bit:ident,)*) => {$(
            if has($bit) {
                changes.$ours = Some(it.$theirs);
            }
        )*};
    }
    copy! {
        pkey_index = pkey_index if IBV_QP_PKEY_INDEX,
        port = port_num if IBV_QP_PORT,
        qkey = qkey if IBV_QP_QKEY,
        timeout = timeout if IBV_QP_TIMEOUT,
        retries = retry_cnt if IBV_QP_RETRY_CNT,
        rnr_retries = rnr_retry if IBV_QP_RNR_RETRY,
        rnr_timer = min_rnr_timer if IBV_QP_MIN_RNR_TIMER,
        reads_out = max_rd_atomic if IBV_QP_MAX_QP_RD_ATOMIC,
        reads_in = max_dest_rd_atomic if IBV_QP_MAX_DEST_RD_ATOMIC,
    }
    Ok(changes)
}

impl Object<Qp> {
    pub fn modify(&self, attributes: &ibv_qp_attr, mask: u32) -> Result<()> {
        only(mask, (IBV_QP_DEST_QPN << 1) - 1)?;
        require(mask & IBV_QP_CAP == 0, "a QP's sizes cannot change")?;
        let control = &mut *lock(&self.control);
        // Each end of XRC may be given the other's attributes (Linux, `modify_qp_mask`).
        let ignored = match control {
            Control::Xrc(_) => IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
            Control::XrcReceiver(_) => {
                IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY
            }
            _ => 0,
        };
        let changes = changes(attributes, mask & !ignored)?;
        let to = match mask & IBV_QP_STATE {
            0 => with_control!(&*control, it => it.state()?)?,
            _ => *QpState::ALL
                .get(attributes.qp_state as usize)
                .ok_or(Fault::invalid("there is no such state"))?,
        };
        if to == QpState::Reset && !matches!(control, Control::XrcReceiver(_)) {
            require(changes == QpAttributes::new(), "a step to RESET takes no attributes")?;
            self.stop(control, false)?;
        } else {
            with_control!(&*control, it => match it.modify(to, &changes) {
                // Nearly every C program asks for less, and rdma-core lets this kernel give more.
                Err(error @ bareverbs::Error::AccessNotLimited { kept, .. }) => {
                    explain(format_args!("ibv_modify_qp: {error}"));
                    let wider = changes.access(changes.access.unwrap_or_default() | kept);
                    it.modify(to, &wider).or(Err(error))?
                }
                outcome => outcome?,
            })?;
        }
        self.write(|it| it.qp_base.state = to as u32);
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(qp: Handle<Qp>, attributes: Option<&ibv_qp_attr>, mask: u32) -> c_int {
    errno("ibv_modify_qp", || qp.get()?.modify(given(attributes)?, mask))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp(
    qp: Handle<Qp>,
    into: Out<'_, ibv_qp_attr>,
    _: u32,
    settings: Out<'_, ibv_qp_init_attr>,
) -> c_int {
    errno("ibv_query_qp", || {
        let qp = qp.get()?;
        let (state, it) = with_control!(&*lock(&qp.control), it => it.query()?)?;
        let (state, alternate) = (state as u32, it.alternate_path);
        let found = ibv_qp_attr {
            qp_state: state,
            cur_qp_state: state,
            path_mtu: it.mtu.map_or(0, |it| it.code().into()),
            path_mig_state: MIGRATIONS
                .iter()
                .position(|&known| Some(known) == it.migration)
                .unwrap_or(0) as u32,
            qkey: it.qkey.unwrap_or(0),
            rq_psn: it.recv_psn.unwrap_or_default().0,
            sq_psn: it.send_psn.unwrap_or_default().0,
            dest_qp_num: it.remote_qpn.unwrap_or_default().0,
            qp_access_flags: it.access.unwrap_or_default().bits(),
            cap: qp.cap,
            ah_attr: it.path.map(Into::into).unwrap_or_default(),
            alt_ah_attr: alternate.map(|it| it.path.into()).unwrap_or_default(),
            pkey_index: it.pkey_index.unwrap_or(0),
            alt_pkey_index: alternate.map_or(0, |it| it.pkey_index),
            en_sqd_async_notify: it.notify_drained.unwrap_or(false).into(),
            max_rd_atomic: it.reads_out.unwrap_or(0),
            max_dest_rd_atomic: it.reads_in.unwrap_or(0),
            min_rnr_timer: it.rnr_timer.unwrap_or(0),
            port_num: it.port.unwrap_or(0),
            timeout: it.timeout.unwrap_or(0),
            retry_cnt: it.retries.unwrap_or(0),
            rnr_retry: it.rnr_retries.unwrap_or(0),
            alt_port_num: alternate.map_or(0, |it| it.path.port),
            alt_timeout: alternate.map_or(0, |it| it.timeout),
            ..Default::default()
        };
        qp.write(|it| it.qp_base.state = state);
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = qp.read(|it| it.qp_base);
        give(into, found)?;
        give(
            settings,
            ibv_qp_init_attr {
                qp_context,
                send_cq,
                recv_cq,
                srq,
                cap: qp.cap,
                qp_type,
                sq_sig_all: (qp.flags != 0).into(),
            },
        )
    })
}
