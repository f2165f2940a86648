//! A new queue pair's rings.

use alloc::boxed::Box;

use bareverbs::Qpn;

use super::send::SendRing;
use super::{Profile, Qp, limits};
use crate::Rule;
use crate::families::hcr::Chip;
use crate::families::hcr::keys::Asker;
use crate::families::hcr::layout::{QpContext, ServiceType, XRC_QPN_BIT};
use crate::families::hcr::qp::carries_frames;
use crate::families::mellanox::receive::{ReceiveRing, ring_bytes};
use crate::function::require;

impl Qp {
    pub(super) fn new(
        chip: &mut Chip,
        profile: &Profile,
        qpn: Qpn,
        context: QpContext,
    ) -> Result<Self, Rule> {
        use QpContext as C;
        let (pd, is_xrc) = (context.get(C::PD), context.get(C::SERVICE) == ServiceType::XRC);
        let srqn = context.get(C::HAS_SRQ).then(|| context.get(C::SRQN).0);
        let is_frames = carries_frames(&context);
        let mut qp = Self {
            context: Box::new(context),
            asker: Asker { pd, qpn },
            send: None,
            receive: None,
            srqn,
        };
        if qpn.0 & XRC_QPN_BIT != 0 {
            let xrcd = context.get(C::XRCD);
            require!(chip, is_xrc, BadNumber, "QP {qpn} has the bit of an XRC receiver");
            profile.check_xrc_domain(chip, xrcd)?;
            return Ok(qp);
        }
        if is_frames && context.get(C::SPREADS) {
            return Ok(qp);
        }
        profile.check_pd(chip, pd)?;
        profile.check_uar(chip, context.get(C::UAR))?;
        // Where there is no receive queue, Linux leaves junk in its sizes.
        let (log_size, log_stride) = (context.get(C::LOG_RQ_SIZE), context.get(C::LOG_RQ_STRIDE));
        // `mlx4_en` gives a queue that it does not use one entry, and neither memory nor a record.
        let receives = srqn.is_none() && !is_xrc && !(is_frames && log_size == 0);
        let sends = !(is_frames && context.get(C::LOG_SQ_SIZE) == 0);
        // Linux keeps within this, in `set_rq_size` and `set_user_sq_size`.
        let longest = context.get(C::LOG_SQ_SIZE).max(if receives { log_size } else { 0 });
        let fits = longest <= limits::LOG_MAX_WORK_QUEUE;
        require!(chip, fits, BadParameter, "QP {qpn} has a work queue of 2^{longest} WQEs");
        let receive_bytes =
            if receives { ring_bytes(&mut chip.function, log_size, log_stride)? } else { 0 };
        let send_bytes = SendRing::bytes(chip, &context)?;
        let list = context.get(C::MTT_OFFSET);
        let pages = profile.buffer(
            chip,
            list,
            context.get(C::LOG_PAGE_SIZE),
            send_bytes + receive_bytes,
        )?;
        let receives_first = receives && log_stride > context.get(C::LOG_SQ_STRIDE);
        let (send_offset, receive_offset) =
            if receives_first { (receive_bytes, 0) } else { (0, send_bytes) };
        qp.send =
            sends.then(|| SendRing::new(chip, qpn, &context, pages, send_offset)).transpose()?;
        if receives {
            let record = (context.get(C::RECORD), context.get(C::RQ_COUNTER));
            qp.receive = Some(ReceiveRing::new(
                &mut chip.function,
                (pages, receive_offset),
                log_size,
                log_stride,
                record,
            )?);
        }
        Ok(qp)
    }

    pub(super) fn is_xrc_receiver(&self) -> bool {
        self.asker.qpn.0 & XRC_QPN_BIT != 0
    }
}
