//! The neutral part of each uverbs command. The driver's part goes to the card's stand-in.

use std::io::Write;
use std::os::fd::IntoRawFd;
use std::{io, ptr, slice};

use bareverbs::backend::Service;
use bareverbs::layouts;

use super::{Context, state};
use crate::cards::{FIRST_QPN, FIRST_SRQN, view};
use crate::libibverbs::Sizes;

pub const GIDS: u32 = 32;
const ERROR_STATE: u8 = 6;
const LAST_WQE_REACHED: u32 = 16;
/// The limit on every count and depth.
pub const MOST: u32 = 1 << 16;
const GET_CONTEXT: u32 = 0;
const QUERY_DEVICE: u32 = 1;
const QUERY_PORT: u32 = 2;
const ALLOC_PD: u32 = 3;
const CREATE_AH: u32 = 5;
const REG_MR: u32 = 9;
const ALLOC_MW: u32 = 14;
const CREATE_CHANNEL: u32 = 17;
const CREATE_CQ: u32 = 18;
const RESIZE_CQ: u32 = 19;
const DESTROY_CQ: u32 = 20;
const CREATE_QP: u32 = 24;
const QUERY_QP: u32 = 25;
const MODIFY_QP: u32 = 26;
const DESTROY_QP: u32 = 27;
const CREATE_SRQ: u32 = 32;
const DESTROY_SRQ: u32 = 35;
const OPEN_XRCD: u32 = 37;
const CREATE_XSRQ: u32 = 39;
const EXTENDED: u32 = 1 << 31;
/// What an extended command has between its header and its body.
const EXTENDED_HEADER: usize = 16;

/// What a card's stand-in is told.
#[derive(Clone, Copy, Debug)]
#[allow(dead_code, reason = "each family reads what it needs")]
pub enum Command {
    Open,
    CreatePd,
    Register { start: u64, address: u64, key: u32 },
    CreateCq { capacity: u32 },
    ResizeCq { capacity: u32 },
    CreateQp { qpn: u32, service: Service, sizes: Sizes, shares: bool },
    ResetQp { qpn: u32 },
    CreateSrq { srqn: u32, depth: u32, sges: u32 },
    CreateAddress { number: u32, gid: [u8; 16] },
}

/// `enum ibv_qp_type`.
pub fn qp_type(service: Service) -> u8 {
    match service {
        Service::Reliable => 2,
        Service::Unreliable => 3,
        Service::Datagram => 4,
        Service::XrcSend => 9,
        Service::XrcReceive => 10,
    }
}

layouts! {
    /// What precedes every command.
    struct Header[8, Little] {
        COMMAND: u32 = word(0);
        REPLY_WORDS: u16 = half(6);
    }
    /// The start of a command that has a reply, and the fields of those that are read here.
    struct Request[56, Little] {
        REPLY: u64 = quad(0);
        PORT: u8 = byte(8);
        REGION_START: u64 = quad(8);
        REGION_ADDRESS: u64 = quad(24);
        TOKEN: u64 = quad(8);
        CQ_CAPACITY: u32 = word(16);
        NEW_CAPACITY: u32 = word(12);
        SEND_DEPTH: u32 = word(32);
        RECV_DEPTH: u32 = word(36);
        SEND_SGES: u32 = word(40);
        RECV_SGES: u32 = word(44);
        INLINE_BYTES: u32 = word(48);
        QP_TYPE: u8 = byte(53);
        SHARES: u8 = byte(54);
        SRQ_DEPTH: u32 = word(20);
        SRQ_SGES: u32 = word(24);
        XRC_SRQ_DEPTH: u32 = word(24);
        XRC_SRQ_SGES: u32 = word(28);
        GID: [u8; 16] = bytes(24);
    }
    /// `ib_uverbs_modify_qp`.
    struct Modify[112, Little] {
        HANDLE: u32 = word(64);
        STATE: u8 = byte(96);
    }
    /// `ib_uverbs_query_device_resp`.
    struct DeviceReply[176, Little] {
        REGION_BYTES: u64 = quad(24);
        PART: u32 = word(44);
        QPS: u32 = word(52);
        DEPTH: u32 = word(56);
        FLAGS: u32 = word(60);
        SGES: u32 = word(64);
        CQ_CAPACITY: u32 = word(76);
        READS_IN: u32 = word(88);
        READS_OUT: u32 = word(100);
        ATOMICS: u32 = word(108);
        WINDOWS: u32 = word(120);
        SRQS: u32 = word(156);
        SRQ_DEPTH: u32 = word(160);
        SRQ_SGES: u32 = word(164);
        PORTS: u8 = byte(171);
    }
    /// `ib_uverbs_query_port_resp`.
    struct PortReply[40, Little] {
        MAX_MESSAGE: u32 = word(4);
        GIDS: u32 = word(16);
        PKEYS: u16 = half(20);
        LID: u16 = half(22);
        STATE: u8 = byte(26);
        MAX_MTU: u8 = byte(27);
        MTU: u8 = byte(28);
        LINK_LAYER: u8 = byte(37);
    }
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

/// Runs a command, or returns `None` if this kernel lacks it.
///
/// # Safety
///
/// The command names writable room of the size that it says for its reply.
pub unsafe fn run(node: i32, frame: &[u8]) -> Option<()> {
    let (header, body) = (view::<Header>(frame), &frame[Header::SIZE..]);
    let (number, mut state) = (header.get(Header::COMMAND), state());
    if number == GET_CONTEXT {
        let row = state.row?;
        let context = Context {
            card: (row.new)(),
            row,
            qps: 0,
            srqs: 0,
            addresses: 0,
            windows: 0,
            cq_token: 0,
            channel: None,
            sharers: Default::default(),
            events: None,
        };
        state.contexts.insert(node, context);
        state.latest = node;
    }
    let context = state.contexts.get_mut(&node)?;
    if number & !EXTENDED == MODIFY_QP {
        let modify = view::<Modify>(&body[if number == MODIFY_QP { 0 } else { EXTENDED_HEADER }..]);
        if modify.get(Modify::STATE) == 0 {
            context.card.command(
                Command::ResetQp { qpn: modify.get(Modify::HANDLE) },
                &[],
                &mut [],
            );
        }
        // A queue pair that fails says that it has taken its last shared receive.
        if modify.get(Modify::STATE) == ERROR_STATE
            && let Some(token) = context.sharers.get(&modify.get(Modify::HANDLE))
        {
            let event = [&token.to_ne_bytes()[..], &words(&[LAST_WQE_REACHED, 0])].concat();
            context.events.as_ref()?.write_all(&event).ok()?;
        }
        return Some(());
    }
    let size = 4 * usize::from(header.get(Header::REPLY_WORDS));
    if number & EXTENDED != 0 || size == 0 {
        return (number & EXTENDED == 0).then_some(());
    }
    let request = view::<Request>(body);
    // SAFETY: the caller vouches for the room.
    let room = unsafe {
        slice::from_raw_parts_mut(
            ptr::with_exposed_provenance_mut(request.get(Request::REPLY) as usize),
            size,
        )
    };
    room.fill(0);
    let (reply, for_card) = context.answer(number, &request)?;
    let (neutral, driver) = room.split_at_mut(reply.len());
    neutral.copy_from_slice(&reply);
    if let Some((command, neutral_size)) = for_card {
        context.card.command(command, &body[neutral_size..], driver);
    }
    Some(())
}

/// The neutral reply; and what the card is told, with where its part of the request starts.
type Answer = (Vec<u8>, Option<(Command, usize)>);

impl Context {
    fn answer(&mut self, number: u32, request: &Request) -> Option<Answer> {
        let next = |counter: &mut u32| std::mem::replace(counter, *counter + 1);
        Some(match number {
            GET_CONTEXT => {
                let (events, writer) = io::pipe().ok()?;
                self.events = Some(writer);
                (words(&[events.into_raw_fd() as u32, 1]), Some((Command::Open, 8)))
            }
            QUERY_DEVICE => (self.device().0.into(), None),
            QUERY_PORT => (self.port(request.get(Request::PORT)).0.into(), None),
            ALLOC_PD => (words(&[1]), Some((Command::CreatePd, 8))),
            CREATE_AH => {
                let (number, gid) = (next(&mut self.addresses), request.get(Request::GID));
                (words(&[number]), Some((Command::CreateAddress { number, gid }, 56)))
            }
            REG_MR => {
                // The same memory gets the same key in both stacks, whatever else they register.
                let start = request.get(Request::REGION_START);
                let key = (start >> 4) as u32 | 1 << 30;
                (
                    words(&[key, key, key]),
                    Some((
                        Command::Register {
                            start,
                            address: request.get(Request::REGION_ADDRESS),
                            key,
                        },
                        40,
                    )),
                )
            }
            ALLOC_MW => {
                (words(&[self.windows, 0x00ab_00fd + (next(&mut self.windows) << 8)]), None)
            }
            CREATE_CHANNEL => {
                let (reader, writer) = io::pipe().ok()?;
                self.channel = Some(writer);
                (words(&[reader.into_raw_fd() as u32]), None)
            }
            CREATE_CQ => {
                self.cq_token = request.get(Request::TOKEN);
                let capacity = request.get(Request::CQ_CAPACITY);
                (words(&[1, capacity]), Some((Command::CreateCq { capacity }, 32)))
            }
            // This only asks whether the driver has the command.
            RESIZE_CQ if request.get(Request::NEW_CAPACITY) == 0 => (words(&[0, 0]), None),
            RESIZE_CQ => {
                let capacity = request.get(Request::NEW_CAPACITY);
                (words(&[capacity, 0]), Some((Command::ResizeCq { capacity }, 16)))
            }
            CREATE_QP => {
                let qpn = FIRST_QPN + next(&mut self.qps);
                if request.get(Request::SHARES) != 0 {
                    self.sharers.insert(qpn, request.get(Request::TOKEN));
                }
                let fields = [
                    Request::SEND_DEPTH,
                    Request::RECV_DEPTH,
                    Request::SEND_SGES,
                    Request::RECV_SGES,
                    Request::INLINE_BYTES,
                ];
                let [send_depth, recv_depth, send_sges, recv_sges, inline_bytes] =
                    fields.map(|field| request.get(field));
                let services =
                    [Service::Reliable, Service::Unreliable, Service::Datagram, Service::XrcSend];
                let service = services
                    .into_iter()
                    .find(|&it| qp_type(it) == request.get(Request::QP_TYPE))?;
                let sizes = (self.row.grant)(
                    service,
                    Sizes { send_depth, recv_depth, send_sges, recv_sges, inline_bytes },
                );
                let Sizes { send_depth, recv_depth, send_sges, recv_sges, inline_bytes } = sizes;
                let command = Command::CreateQp {
                    qpn,
                    service,
                    sizes,
                    shares: request.get(Request::SHARES) != 0,
                };
                (
                    words(&[
                        qpn,
                        qpn,
                        send_depth,
                        recv_depth,
                        send_sges,
                        recv_sges,
                        inline_bytes,
                        0,
                    ]),
                    Some((command, 56)),
                )
            }
            CREATE_SRQ | CREATE_XSRQ => {
                let (depth, sges, size) = match number {
                    CREATE_SRQ => (Request::SRQ_DEPTH, Request::SRQ_SGES, 32),
                    _ => (Request::XRC_SRQ_DEPTH, Request::XRC_SRQ_SGES, 48),
                };
                let (srqn, depth, sges) =
                    (FIRST_SRQN + next(&mut self.srqs), request.get(depth), request.get(sges));
                (
                    words(&[srqn, depth, sges, srqn]),
                    Some((Command::CreateSrq { srqn, depth, sges }, size)),
                )
            }
            // Our stack asks only whether a queue pair has more rights than it was given.
            QUERY_QP => (Vec::new(), None),
            DESTROY_CQ | DESTROY_QP | DESTROY_SRQ | OPEN_XRCD => (Vec::new(), None),
            _ => return None,
        })
    }

    fn device(&self) -> DeviceReply {
        let counts = [
            DeviceReply::QPS,
            DeviceReply::DEPTH,
            DeviceReply::CQ_CAPACITY,
            DeviceReply::WINDOWS,
            DeviceReply::SRQS,
            DeviceReply::SRQ_DEPTH,
        ];
        let reply =
            counts.into_iter().fold(DeviceReply::ZERO, |reply, field| reply.with(field, MOST));
        reply
            .with(DeviceReply::REGION_BYTES, u64::MAX)
            .with(DeviceReply::PART, self.row.pci_id.1.into())
            .with(DeviceReply::FLAGS, self.row.flags)
            .with(DeviceReply::SGES, self.row.sges)
            .with(DeviceReply::SRQ_SGES, self.row.habits.srq_sges.unwrap_or(self.row.sges))
            .with(DeviceReply::READS_IN, 16)
            .with(DeviceReply::READS_OUT, 16)
            .with(DeviceReply::ATOMICS, 1)
            .with(DeviceReply::PORTS, 2)
    }

    fn port(&self, port: u8) -> PortReply {
        const ACTIVE: u8 = 4;
        const MTU_4096: u8 = 5;
        PortReply::ZERO
            .with(PortReply::MAX_MESSAGE, 1 << 30)
            .with(PortReply::GIDS, GIDS)
            .with(PortReply::PKEYS, 1)
            .with(PortReply::LID, 1)
            .with(PortReply::STATE, ACTIVE)
            .with(PortReply::MAX_MTU, MTU_4096)
            .with(PortReply::MTU, MTU_4096)
            .with(PortReply::LINK_LAYER, 1 + u8::from(self.row.is_ethernet(port)))
    }
}
