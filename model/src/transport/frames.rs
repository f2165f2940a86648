//! Plain Ethernet frames, on a card that sends and receives them through queue pairs.

use alloc::vec;

use bareverbs::{Lid, Qpn};

use super::memory::gather;
use super::qp::{Context, Qp};
use super::{Host, Operation, Received, ReceivedKind, SendWqe, Service, Status};
use crate::switch::{Direction, Fare};
use crate::wire::offload::{self, Offloads, Outgoing};
use crate::wire::{ETHER_TYPE_VLAN, Network};

/// The longest frame that any port can be set up for.
const LONGEST: usize = 10_000;
/// The longest IP packet, with room for its Ethernet header and tags.
const LONGEST_SEGMENT: u32 = (1 << 16) + 64;
/// The most frames that one is cut into, which bounds the work of a step.
const MOST_PIECES: usize = 2048;

impl<Q> Qp<Q> {
    pub(super) fn send_frame<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        wqe: &SendWqe,
        length: u32,
    ) -> Result<(), Status> {
        let Operation::Frame { ip_checksum, transport_checksum, segmentation, vlan, loopback } =
            wqe.operation
        else {
            return Err(Status::LocalOperation);
        };
        (length <= LONGEST_SEGMENT).then_some(()).ok_or(Status::LocalLength)?;
        let mut bytes = vec![0; length as usize];
        gather(cx.host, &mut self.front, wqe, 0, &mut bytes).or(Err(Status::LocalProtection))?;
        let tag = vlan.map(|tag| [ETHER_TYPE_VLAN, tag]);
        let segmentation = segmentation.map(|(headers, most)| (headers.into(), most.into()));
        let offloads = Offloads { ip_checksum, transport_checksum, segmentation, tag };
        let mut outgoing =
            Outgoing::new(bytes, offloads, LONGEST).or(Err(Status::LocalOperation))?;
        let direction = if loopback { Direction::Back } else { Direction::Out };
        // A segment is sent whole, on credit that the port may not have yet.
        for _ in 0..MOST_PIECES {
            let mut frame = cx.switch.frame();
            frame.fill(&outgoing.next_frame());
            cx.switch.send(cx.ports[self.port_index()].jack(), frame, direction, Fare::Credit);
            if outgoing.is_finished() {
                return Ok(());
            }
        }
        Err(Status::LocalLength)
    }

    /// Drops the frame if no receive waits.
    pub(super) fn receive_frame<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>, frame: &[u8]) {
        if self.service != Service::Frames || !self.state.receives() || !self.take_receive(cx) {
            return;
        }
        let stripped = offload::strip_tag(frame)
            .filter(|it| self.attributes.strips_vlan && it.1 == ETHER_TYPE_VLAN);
        let length = match self.store(cx, 0, stripped.as_ref().map_or(frame, |it| &it.0)) {
            Ok(length) => length,
            Err(status) => return self.fail_receive(cx, status),
        };
        let received = Received {
            kind: ReceivedKind::Send,
            length,
            solicited: false,
            source_qpn: Qpn(0),
            slid: Lid(0),
            sl: 0,
            path_bits: 0,
            pkey: 0,
            pkey_index: 0,
            grh: false,
            network: Network::Local,
            source_mac: [0; 6],
            vlan: stripped.map(|it| it.2),
        };
        self.finish_receive(cx, &received);
    }
}
