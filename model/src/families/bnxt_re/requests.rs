//! The firmware's register channel, and which part of the card answers each request.

use bareverbs::layout::Layout;

use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;

use super::layout::*;
use super::{Card, Outcome, Refusal, backing_store, limits};
use crate::function::{Function, require};
use crate::subnet::PortState;
use crate::{Command, Rule};

/// The most requests that wait behind one that hangs.
const MAX_WAITING: usize = 16;
const REPLY_ALIGNMENT: u64 = 8;

type Window = [u8; REQUEST_WINDOW_SIZE];

pub(super) struct Channel {
    pub(super) window: Window,
    /// Each with the status that an injected fault has chosen for it.
    waiting: VecDeque<(Window, Option<u8>)>,
}

impl Default for Channel {
    fn default() -> Self {
        Self { window: [0; _], waiting: VecDeque::new() }
    }
}

impl Channel {
    pub(super) fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub(super) fn trigger(&mut self, function: &mut Function) -> Result<(), Rule> {
        let kind = RequestHeader::read_padded(&self.window).get(RequestHeader::KIND);
        // A driver that has given up on a request may try the next.
        let most = if function.faults.hanging { MAX_WAITING } else { 1 };
        let free = self.waiting.len() < most;
        require!(function, free, CommandProtocol, "{kind:?} came before the last request's reply");
        self.waiting.push_back((self.window, function.faults.command(kind.0)));
        Ok(())
    }
}

/// The request that a window holds or points to.
fn fetch(function: &mut Function, window: &Window) -> Result<Vec<u8>, Rule> {
    let short: ShortRequest = Layout::read_padded(window);
    if short.get(ShortRequest::SIGNATURE) != SHORT_SIGNATURE {
        return Ok(window.to_vec());
    }
    let (kind, length) = (short.get(ShortRequest::KIND), short.get(ShortRequest::LENGTH).into());
    let fits = (RequestHeader::SIZE..=limits::MAX_REQUEST).contains(&length);
    require!(function, fits, CommandProtocol, "{kind:?} has {length} bytes");
    let mut request = vec![0; length];
    function.read(short.get(ShortRequest::ADDRESS), &mut request)?;
    let found = RequestHeader::read_padded(&request).get(RequestHeader::KIND);
    require!(function, found == kind, CommandProtocol, "a short {kind:?} points to {found:?}");
    Ok(request)
}

fn status_of(refusal: Refusal) -> RequestStatus {
    match refusal {
        Refusal::Mistake(Rule::CommandOrder | Rule::ObjectInUse) | Refusal::Failed => {
            RequestStatus::FAILED
        }
        Refusal::Mistake(Rule::Unreserved) | Refusal::NoResources => RequestStatus::NO_RESOURCES,
        Refusal::Mistake(_) => RequestStatus::INVALID_PARAMETERS,
        Refusal::Unsupported => RequestStatus::NOT_SUPPORTED,
        Refusal::Injected(status) => RequestStatus(status.into()),
    }
}

fn reply(layout: impl AsRef<[u8]>) -> Vec<u8> {
    layout.as_ref().to_vec()
}

fn id_reply(id: u32) -> Vec<u8> {
    reply(IdReply::ZERO.with(IdReply::ID, id))
}

impl Card {
    /// Answers the oldest waiting request, and tells whether there was one.
    pub(super) fn run_request(&mut self) -> bool {
        let may_run = !self.chip.function.faults.hanging;
        let Some((window, injected)) = self.requests.waiting.pop_front_if(|_| may_run) else {
            return false;
        };
        let Ok(request) = fetch(&mut self.chip.function, &window) else { return true };
        let header: RequestHeader = Layout::read_padded(&request);
        let (kind, address) =
            (header.get(RequestHeader::KIND), header.get(RequestHeader::REPLY_ADDRESS));
        let outcome = match injected {
            Some(status) => Err(Refusal::Injected(status)),
            None => self.answer(header, &request),
        };
        let status = outcome.as_ref().map_or_else(|&why| status_of(why), |_| RequestStatus::OK);
        let mut reply = outcome.unwrap_or_else(|_| id_reply(0));
        let start = ReplyHeader::ZERO
            .with(ReplyHeader::STATUS, status)
            .with(ReplyHeader::KIND, kind)
            .with(ReplyHeader::SEQUENCE, header.get(RequestHeader::SEQUENCE))
            .with(ReplyHeader::LENGTH, reply.len() as u16);
        reply[..ReplyHeader::SIZE].copy_from_slice(&start.0);
        reply.last_mut().into_iter().for_each(|complete| *complete = 1);
        if self.chip.function.publish(address, &reply).is_ok() {
            self.chip.report_done(header);
        }
        self.chip.function.log.command(Command {
            opcode: kind.0,
            name: kind.name(),
            inbox: request,
            output: address,
            outbox: reply,
            status: status.0 as u8,
            ..Command::default()
        });
        true
    }

    fn answer(&mut self, header: RequestHeader, request: &[u8]) -> Outcome<Vec<u8>> {
        use RequestKind as K;
        let (function, kind) = (&mut self.chip.function, header.get(RequestHeader::KIND));
        let (target, address) =
            (header.get(RequestHeader::TARGET), header.get(RequestHeader::REPLY_ADDRESS));
        let aligned = address.is_multiple_of(REPLY_ALIGNMENT);
        require!(function, aligned, Misaligned, "{kind:?} wants its reply at {address:#x}");
        let own = [NONE, limits::FUNCTION].contains(&target);
        require!(function, own, BadParameter, "{kind:?} is about function {target}");
        Ok(match kind {
            K::VER_GET => reply(self.chip.spec.adjusted(limits::version(self.chip.is_p7()))),
            K::FUNC_QCAPS => reply(limits::capabilities(self.mac)),
            K::FUNC_RESOURCE_QCAPS => reply(limits::resources()),
            K::FUNC_BACKING_STORE_QCAPS => reply(backing_store::needs(&self.chip.spec)),
            K::FUNC_QCFG if self.chip.is_p7() => {
                reply(limits::with_doorbells(self.chip.state.setup.settings(self.mac)))
            }
            K::FUNC_QCFG => reply(self.chip.state.setup.settings(self.mac)),
            K::QUEUE_QPORTCFG => reply(limits::port_queues()),
            K::PORT_PHY_QCAPS => reply(limits::phy_capabilities()),
            K::PORT_PHY_QCFG => {
                let is_up = self.only_port().state() == PortState::Active;
                reply(limits::phy_state(is_up, self.chip.spec.harsh))
            }
            K::VNIC_QCAPS => reply(limits::vnic_capabilities()),
            K::RING_ALLOC => id_reply(self.chip.allocate_ring(Layout::read_padded(request))?),
            K::STAT_CTX_ALLOC => {
                id_reply(self.chip.allocate_statistics(Layout::read_padded(request))?)
            }
            K::VNIC_ALLOC => id_reply(self.chip.allocate_vnic()?),
            K::VNIC_RSS_COS_LB_CTX_ALLOC => id_reply(self.chip.allocate_rss_table()?),
            K::CFA_L2_FILTER_ALLOC => {
                let filter = self.chip.allocate_filter(Layout::read_padded(request))?;
                reply(FilterReply::ZERO.with(FilterReply::FILTER, filter.into()))
            }
            _ => self.obey(kind, request).map(|()| id_reply(0))?,
        })
    }

    /// Carries out a request whose reply has only a status.
    fn obey(&mut self, kind: RequestKind, request: &[u8]) -> Outcome {
        use RequestKind as K;
        let (chip, id) = (&mut self.chip, IdRequest::read_padded(request).get(IdRequest::ID));
        match kind {
            K::FUNC_RESET => self.reset_by_request(),
            K::FUNC_DRV_RGTR => chip.register_driver(Layout::read_padded(request))?,
            K::FUNC_DRV_UNRGTR => self.unregister_driver()?,
            K::FUNC_CFG => chip.configure_function(Layout::read_padded(request))?,
            K::FUNC_BACKING_STORE_CFG => chip.configure_store(&Layout::read_padded(request))?,
            K::PORT_PHY_CFG => {
                let link = ConfigurePhy::read_padded(request);
                let is_forced = link.get(ConfigurePhy::FORCE_SPEED)
                    && link.get(ConfigurePhy::FORCED_SPEED) == limits::SPEED_100G;
                let suits_peer = is_forced || !chip.spec.harsh;
                self.only_port().set_enabled(suits_peer && !link.get(ConfigurePhy::FORCE_DOWN));
            }
            K::RING_FREE => chip.free_ring(Layout::read_padded(request))?,
            K::STAT_CTX_FREE => chip.free_statistics(id)?,
            K::VNIC_CFG => chip.configure_vnic(Layout::read_padded(request))?,
            K::VNIC_FREE => chip.free_vnic(id)?,
            K::VNIC_RSS_COS_LB_CTX_FREE => chip.free_rss_table(id)?,
            K::CFA_L2_FILTER_FREE => chip.free_filter(Layout::read_padded(request))?,
            K::CFA_L2_SET_RX_MASK => chip.set_receive_mask(Layout::read_padded(request))?,
            K::PORT_QSTATS => self.write_statistics(),
            // The card has no flash, lights or further counters to list, and keeps no log.
            K::NVM_GET_DEV_INFO | K::PORT_LED_QCAPS | K::PORT_QSTATS_EXT | K::FW_SET_TIME => {}
            // These tune what the card may do: spread frames, split headers off, delay interrupts.
            K::VNIC_RSS_CFG | K::VNIC_PLCMODES_CFG | K::RING_CMPL_RING_CFG_AGGINT_PARAMS => {}
            // Drivers learn what firmware can do by asking, so this is no mistake.
            _ => return Err(Refusal::Unsupported),
        }
        Ok(())
    }
}
