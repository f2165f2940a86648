//! A completion, in terms that both stacks have.

use bareverbs::{Opcode, Rkey, Status, raw};

use crate::libibverbs::Wc;

/// All that libibverbs defines of a completion. It has no opcode or size for a failed one, and no
/// size for a send or a write.
#[derive(Debug, PartialEq, Eq)]
pub struct Report {
    pub id: u64,
    qpn: u32,
    status: Option<Status>,
    vendor_code: Option<u32>,
    opcode: Option<Opcode>,
    bytes: Option<u32>,
    immediate: Option<u32>,
    invalidated: Option<Rkey>,
    /// The queue pair, the LID, the service level, the path bits, and whether it was routed.
    source: Option<(u32, u16, u8, u8, bool)>,
}

impl Report {
    fn defined(mut self, is_datagram: impl Fn(u32) -> bool) -> Self {
        let succeeded = self.status == Some(Status::Success);
        self.opcode = self.opcode.filter(|_| succeeded);
        self.vendor_code = self.vendor_code.filter(|_| !succeeded);
        let received = matches!(self.opcode, Some(Opcode::Recv | Opcode::RecvWrite));
        let fetched =
            matches!(self.opcode, Some(Opcode::Read | Opcode::CompareSwap | Opcode::FetchAdd));
        self.bytes = self.bytes.filter(|_| received || fetched);
        self.immediate = self.immediate.filter(|_| received);
        self.invalidated = self.invalidated.filter(|_| received);
        self.source = self.source.filter(|_| received && is_datagram(self.qpn));
        self
    }

    pub fn of_ours(completion: &raw::Completion, is_datagram: impl Fn(u32) -> bool) -> Self {
        let source = completion.source();
        let report = Self {
            id: completion.id(),
            qpn: completion.qpn().0,
            status: Some(completion.status()),
            vendor_code: completion.vendor_code(),
            opcode: Some(completion.opcode()),
            bytes: Some(completion.bytes()),
            immediate: completion.immediate(),
            invalidated: completion.invalidated(),
            source: Some((
                source.qpn.0,
                source.lid.0,
                source.service_level,
                source.path_bits,
                source.has_route_header,
            )),
        };
        report.defined(is_datagram)
    }

    pub fn of_c(wc: &Wc, is_datagram: impl Fn(u32) -> bool) -> Self {
        use Opcode::*;
        use Status::*;
        // `enum ibv_wc_status` and `enum ibv_wc_opcode`.
        const STATUSES: [(u32, Status); 15] = [
            (0, Success),
            (1, LocalLength),
            (2, LocalOperation),
            (4, LocalProtection),
            (5, Flushed),
            (6, WindowBind),
            (7, BadResponse),
            (8, LocalAccess),
            (9, RemoteInvalidRequest),
            (10, RemoteAccess),
            (11, RemoteOperation),
            (12, RetryExceeded),
            (13, RnrRetryExceeded),
            (16, RemoteAborted),
            (21, General),
        ];
        const OPCODES: [(u32, Opcode); 9] = [
            (0, Send),
            (1, Write),
            (2, Read),
            (3, CompareSwap),
            (4, FetchAdd),
            (5, Bind),
            (6, Invalidate),
            (128, Recv),
            (129, RecvWrite),
        ];
        fn find<T: Copy>(table: &[(u32, T)], code: u32) -> Option<T> {
            table.iter().find(|row| row.0 == code).map(|row| row.1)
        }
        let has = |flag| wc.flags & flag != 0;
        let report = Self {
            id: wc.id,
            qpn: wc.qpn,
            status: find(&STATUSES, wc.status),
            vendor_code: Some(wc.vendor_code),
            opcode: find(&OPCODES, wc.opcode),
            bytes: Some(wc.bytes),
            immediate: has(Wc::IMMEDIATE).then_some(u32::from_be(wc.word)),
            invalidated: has(Wc::INVALIDATED).then_some(Rkey(wc.word)),
            source: Some((wc.source_qpn, wc.lid, wc.service_level, wc.path_bits, has(Wc::ROUTED))),
        };
        report.defined(is_datagram)
    }
}
