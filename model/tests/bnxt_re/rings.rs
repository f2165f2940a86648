//! One end of a connection: a queue pair, its completion queue, a shared receive queue and a region.

use std::net::{Ipv4Addr, Ipv6Addr};

use bareverbs::bnxt_re::layout::*;
use bareverbs::{Gid, Lkey, Psn, Qpn, Rkey};
use bareverbs_model::{Fabric, Model};

use crate::driver::*;

pub const DEPTH: u32 = 16;
pub const CQ_DEPTH: u32 = 32;
pub const WQE: usize = FIXED_WQE_SLOTS * SLOT_SIZE;
pub const BUFFER: usize = 2 * PAGE;
pub const DOORBELL_PAGE: u32 = 1;
pub const PD: u32 = 3;
pub const QKEY: u32 = 0x1111;
const MTU: u32 = 1024;
const FIRST_PSN: u32 = 0xff_fffa;

#[derive(Clone, Copy)]
pub struct Shape {
    pub kind: QpKind,
    pub network: Network,
    pub shares_receives: bool,
}

pub const RC: Shape = Shape { kind: QpKind::RC, network: Network::V2_IPV4, shares_receives: false };

pub struct End {
    pub driver: Driver,
    shape: Shape,
    gid: Gid,
    pub creation: CreateQp,
    pub qpn: u32,
    pub cq: u32,
    pub srq: u32,
    pub ah: u32,
    pub key: u32,
    pub buffer: u64,
    pub completions: u64,
    pub sent: u32,
    received: u32,
    pub polled: u32,
    pub psn: u32,
}

pub fn all_access() -> RegionAccess {
    use RegionAccess as A;
    let flags = [A::LOCAL_WRITE, A::REMOTE_READ, A::REMOTE_WRITE, A::REMOTE_ATOMIC, A::BIND];
    flags.into_iter().fold(A::ZERO, |access, flag| access.with(flag, true))
}

pub fn control(opcode: WqeOpcode) -> WqeControl {
    WqeControl::ZERO.with(WqeControl::OPCODE, opcode).with(WqeControl::SIGNALED, true)
}

/// The header of a request with one piece. Sends ignore the remote part.
pub fn rdma(opcode: WqeOpcode, (address, key): (u64, u32), length: u32) -> RdmaWqe {
    RdmaWqe::ZERO
        .with(RdmaWqe::CONTROL, control(opcode).with(WqeControl::SIZE_SLOTS, 3))
        .with(RdmaWqe::LENGTH, length)
        .with(RdmaWqe::REMOTE_ADDRESS, address)
        .with(RdmaWqe::RKEY, Rkey(key))
}

pub fn fetch_add((address, key): (u64, u32), amount: u64) -> AtomicWqe {
    AtomicWqe::ZERO
        .with(AtomicWqe::CONTROL, control(WqeOpcode::FETCH_ADD))
        .with(AtomicWqe::REMOTE_ADDRESS, address)
        .with(AtomicWqe::RKEY, Rkey(key))
        .with(AtomicWqe::SWAP_OR_ADD, amount)
}

pub fn kind(entry: &Cqe) -> CqeKind {
    entry.get(Cqe::TRAILER).get(CqeTrailer::KIND)
}

pub fn send_status(entry: &Cqe) -> SendStatus {
    entry.get(Cqe::TRAILER).get(CqeTrailer::SEND_STATUS)
}

impl End {
    pub fn new(mut driver: Driver, shape: Shape) -> Self {
        use {CreateCq as C, CreateQp as Q, CreateSrq as S, RegisterRegion as R};
        let [a, b, c, d, e, f] = driver.mac;
        let gid = Gid(match shape.network {
            Network::V2_IPV4 => Ipv4Addr::new(192, 0, 2, f).to_ipv6_mapped().octets(),
            _ => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, f.into()).octets(),
        });
        let reversed = u128::from_be_bytes(gid.0).to_le_bytes();
        let source = SetGid::ZERO.with(SetGid::SWAPPED_MAC, [b, a, d, c, f, e]);
        driver.must(Opcode::ADD_GID, source.with(SetGid::REVERSED_GID, reversed));

        let buffer = driver.allocate(BUFFER);
        let key = driver.must(Opcode::ALLOCATE_MRW, AllocateKey::ZERO.with(AllocateKey::PD, PD));
        let region = (R::ZERO.with(R::KEY, key).with(R::ACCESS, all_access()))
            .with(R::PAGE_SHIFT, BUFFER.ilog2() as u8)
            .with(R::LIST_PAGE_SHIFT, PAGE.ilog2() as u8)
            .with(R::ADDRESS, buffer)
            .with(R::START, buffer);
        driver.must(Opcode::REGISTER_MR, region.with(R::LENGTH, BUFFER as u64));

        let [completions, sends, receives, reads] = [PAGE; 4].map(|size| driver.allocate(size));
        let cq = (C::ZERO.with(C::ADDRESS, completions).with(C::ENTRIES, CQ_DEPTH))
            .with(C::NOTIFICATION_RING, FIRST)
            .with(C::DOORBELL_PAGE, DOORBELL_PAGE);
        let cq = driver.must(Opcode::CREATE_CQ, cq);
        let srq = (S::ZERO.with(S::ADDRESS, receives).with(S::ENTRIES, DEPTH as u16))
            .with(S::PD, PD)
            .with(S::NOTIFICATION_RING, FIRST)
            .with(S::DOORBELL_PAGE, DOORBELL_PAGE);
        let srq = driver.must(Opcode::CREATE_SRQ, srq);
        let creation = (Q::ZERO.with(Q::KIND, shape.kind).with(Q::PD, PD))
            .with(Q::DOORBELL_PAGE, DOORBELL_PAGE)
            .with(Q::FAST_REGISTER, true)
            .with(Q::USES_SRQ, shape.shares_receives)
            .with(Q::SRQ, srq)
            .with(Q::SEND_CQ, cq)
            .with(Q::RECEIVE_CQ, cq)
            .with(Q::SEND_ADDRESS, sends)
            .with(Q::SEND_ENTRIES, DEPTH)
            .with(Q::RECEIVE_ADDRESS, receives)
            .with(Q::RECEIVE_ENTRIES, DEPTH)
            .with(Q::RECEIVE_SGES, FIXED_MAX_SGES as u8)
            .with(Q::INCOMING_READS_ADDRESS, reads)
            .with(Q::OUTGOING_READS_ADDRESS, reads + PAGE as u64 / 2);
        let qpn = driver.must(Opcode::CREATE_QP, creation);
        let (ah, sent, received, polled, psn) = (0, 0, 0, 0, FIRST_PSN);
        Self {
            driver,
            shape,
            gid,
            creation,
            qpn,
            cq,
            srq,
            ah,
            key,
            buffer,
            completions,
            sent,
            received,
            polled,
            psn,
        }
    }

    pub fn apart(shape: Shape) -> [Self; 2] {
        let fabric = Fabric::new();
        [shape; 2].map(|it| Self::new(Driver::open_on(&fabric.add(Model::BnxtRe).unwrap()), it))
    }

    pub fn join(mut ends: [Self; 2]) -> [Self; 2] {
        use CreateAh as A;
        for side in 0..2 {
            for state in [QpState::INIT, QpState::RTR, QpState::RTS] {
                let step = ends[side].step(state, &ends[1 - side]);
                ends[side].driver.must(Opcode::MODIFY_QP, step);
            }
            let peer = &ends[1 - side];
            let handle = (A::ZERO.with(A::PD, PD).with(A::NETWORK, peer.shape.network))
                .with(A::DGID, peer.gid)
                .with(A::DMAC, peer.driver.mac);
            ends[side].ah = ends[side].driver.must(Opcode::CREATE_AH, handle);
        }
        ends
    }

    pub fn pair(shape: Shape) -> [Self; 2] {
        Self::join(Self::apart(shape))
    }

    /// The command that takes the queue pair to `state`, on its way to a connection with `peer`.
    pub fn step(&self, state: QpState, peer: &Self) -> ModifyQp {
        use {ModifyQp as M, QpChanges as C};
        let changes: &[_] = match state {
            QpState::INIT => &[C::ACCESS, C::QKEY],
            QpState::RTR => &[
                C::SGID_INDEX,
                C::PATH_MTU,
                C::DGID,
                C::DMAC,
                C::DESTINATION_QPN,
                C::RECEIVE_PSN,
                C::INCOMING_READS,
                C::MIN_RNR_TIMER,
            ],
            QpState::RTS => {
                &[C::SEND_PSN, C::TIMEOUT, C::RETRY_COUNT, C::RNR_RETRY, C::OUTGOING_READS]
            }
            _ => &[],
        };
        let changes = changes.iter().fold(C::ZERO, |all, &change| all.with(change, true));
        (M::ZERO.with(M::QPN, Qpn(self.qpn)).with(M::STATE, state))
            .with(M::CHANGES, changes.with(C::STATE, true))
            .with(M::ACCESS, QpAccess([0xf]))
            .with(M::QKEY, QKEY)
            .with(M::NETWORK, self.shape.network)
            .with(M::DGID, peer.gid)
            .with(M::DMAC, peer.driver.mac)
            .with(M::DESTINATION_QPN, Qpn(peer.qpn))
            .with(M::PATH_MTU, PathMtu::B1024)
            .with(M::TIMEOUT, 10)
            .with(M::RETRY_COUNT, 2)
            .with(M::SEND_PSN, Psn(FIRST_PSN))
            .with(M::RECEIVE_PSN, Psn(FIRST_PSN))
            .with(M::OUTGOING_READ_ENTRIES, outgoing_read_entries(4) as u8)
            .with(M::INCOMING_READ_ENTRIES, incoming_read_entries(4) as u8)
    }

    /// How a peer names the buffer.
    pub fn target(&self) -> (u64, u32) {
        (self.buffer, self.key)
    }

    fn piece(&self, length: u32) -> Sge {
        let piece = Sge::ZERO.with(Sge::ADDRESS, self.buffer).with(Sge::LENGTH, length);
        piece.with(Sge::LKEY, Lkey(self.key))
    }

    /// Writes a request for the first `length` bytes of the buffer, and returns its address. With
    /// no bytes, it is one that the card carries out alone.
    pub fn build(&mut self, header: impl AsRef<[u8]>, length: u32) -> u64 {
        let (ring, index) = (self.creation.get(CreateQp::SEND_ADDRESS), self.sent % DEPTH);
        let slot = ring + u64::from(index) * WQE as u64;
        self.driver.write(slot, [header.as_ref(), &self.piece(length).0].concat());
        let next = (self.psn + length.div_ceil(MTU)) & 0xff_ffff;
        let psns = PsnEntry::ZERO.with(PsnEntry::FIRST_PSN, Psn(self.psn));
        let entry = LongPsnEntry::ZERO
            .with(LongPsnEntry::PSNS, psns.with(PsnEntry::NEXT_PSN, Psn(next)))
            .with(LongPsnEntry::START, index as u16);
        let offset = DEPTH as usize * WQE + index as usize * LongPsnEntry::SIZE;
        self.driver.write(ring + offset as u64, entry);
        (self.sent, self.psn) = (self.sent + 1, next);
        slot
    }

    pub fn ring(&self) {
        self.driver.ring(DOORBELL_PAGE, doorbell(DoorbellKind::SQ, self.qpn, self.sent, DEPTH));
    }

    pub fn post(&mut self, header: impl AsRef<[u8]>, length: u32) {
        self.build(header, length);
        self.ring();
    }

    /// Posts a request, and returns how it ends.
    #[track_caller]
    pub fn run(&mut self, header: impl AsRef<[u8]>, length: u32) -> SendStatus {
        self.post(header, length);
        let entry = self.poll().expect("the request ends");
        assert_eq!(kind(&entry), CqeKind::SEND);
        send_status(&entry)
    }

    #[track_caller]
    pub fn write_to(&mut self, target: (u64, u32), length: u32) -> SendStatus {
        self.run(rdma(WqeOpcode::WRITE, target, length), length)
    }

    /// Offers the whole buffer, and returns the request's address.
    pub fn post_receive(&mut self) -> u64 {
        let index = self.received % DEPTH;
        let control = control(WqeOpcode::RECEIVE).with(WqeControl::SIZE_SLOTS, 3);
        let header =
            ReceiveWqe::ZERO.with(ReceiveWqe::CONTROL, control).with(ReceiveWqe::TAG, index);
        let slot = self.creation.get(CreateQp::RECEIVE_ADDRESS) + u64::from(index) * WQE as u64;
        self.driver.write(slot, [&header.0[..], &self.piece(BUFFER as u32).0].concat());
        self.received += 1;
        let (kind, id) = match self.shape.shares_receives {
            true => (DoorbellKind::SRQ, self.srq),
            false => (DoorbellKind::RQ, self.qpn),
        };
        self.driver.ring(DOORBELL_PAGE, doorbell(kind, id, self.received, DEPTH));
        slot
    }

    pub fn ring_cq(&self, kind: DoorbellKind) {
        let page = if kind == DoorbellKind::CQ_ARM_ENABLE { 0 } else { DOORBELL_PAGE };
        self.driver.ring(page, doorbell(kind, self.cq, self.polled, CQ_DEPTH));
    }

    pub fn poll(&mut self) -> Option<Cqe> {
        let offset = u64::from(self.polled % CQ_DEPTH) * Cqe::SIZE as u64;
        let entry: Cqe = self.driver.load(self.completions + offset);
        let phase = entry.get(Cqe::TRAILER).get(CqeTrailer::PHASE);
        (phase != (self.polled / CQ_DEPTH % 2 == 1)).then(|| {
            self.polled += 1;
            self.ring_cq(DoorbellKind::CQ);
            entry
        })
    }

    pub fn poll_kinds(&mut self) -> Vec<CqeKind> {
        std::iter::from_fn(|| self.poll()).map(|entry| kind(&entry)).collect()
    }

    pub fn state(&mut self) -> QpState {
        self.driver.must(Opcode::QUERY_QP, id(self.qpn));
        self.driver.load::<QpAnswer>(self.driver.outbox).get(QpAnswer::STATE)
    }
}
