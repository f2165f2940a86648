//! Seeded requests, paths and messages.

use std::ptr::NonNull;

use bareverbs::backend::Service;
use bareverbs::{Access, Features, GRH_BYTES};
use fastrand::Rng;

use crate::cards::Message;
use crate::libibverbs::{Route, SGES, Sge, Sizes, Verb, Work};

pub const ADDRESSES: u32 = 16;
const REGION_BYTES: usize = 1 << 14;

/// A MAC and a VLAN.
pub type Link = ([u8; 6], Option<u16>);

pub struct Random {
    pub rng: Rng,
    /// The bytes that inline sends carry, and that windows are bound to.
    pub region: NonNull<[u8]>,
    features: Features,
    least_gathered: u32,
    posted: u64,
}

impl Random {
    pub fn new(seed: u64, features: Features, empty_entries: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let region = Vec::leak(vec![0; REGION_BYTES]);
        rng.fill(region);
        Self {
            rng,
            region: region.into(),
            features,
            least_gathered: (!empty_entries).into(),
            posted: 0,
        }
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    /// A number up to `most`. Both ends are likely, because faults gather there.
    fn up_to(&mut self, most: u32) -> u32 {
        match self.rng.u8(..8) {
            0 => most,
            1 => 0,
            2..5 => most.min(1),
            _ => self.rng.u32(..=most),
        }
    }

    fn work(&mut self, sges: u32, least_len: u32) -> Work {
        self.posted += 1;
        let rng = &mut self.rng;
        let mut work = Work {
            id: rng.u64(..) << 32 | self.posted,
            remote: rng.u64(..),
            compare_add: rng.u64(..),
            swap: rng.u64(..),
            immediate: rng.u32(..),
            rkey: rng.u32(..),
            number: rng.u32(..1 << 24),
            count: sges.min(SGES as u32),
            ..Work::default()
        };
        for index in 0..work.count as usize {
            let len = self.up_to(1 << 16).max(least_len);
            work.sges[index] =
                Sge { address: self.rng.u64(..), len, lkey: self.rng.u32(1 << 12..) };
        }
        work
    }

    /// A receive; if it is `oversized`, one that the queue must refuse.
    pub fn receive(&mut self, sges: u32, datagram: bool, oversized: bool) -> Work {
        let count = if oversized { sges + 1 } else { self.up_to(sges).max(datagram.into()) };
        self.work(count, if datagram { GRH_BYTES as u32 } else { 1 })
    }

    fn verb(&mut self, service: Service) -> Verb {
        use Verb::*;
        let verbs = match service {
            Service::Datagram => &[Send, SendImmediate][..],
            Service::Unreliable => &[Send, SendImmediate, Write, WriteImmediate, Bind, Invalidate],
            _ => &[
                Send,
                SendImmediate,
                Write,
                WriteImmediate,
                Read,
                CompareSwap,
                FetchAdd,
                Bind,
                Invalidate,
                SendInvalidate,
            ],
        };
        let offered = verbs.iter().filter(|verb| {
            self.features.contains(match verb {
                CompareSwap | FetchAdd => Features::ATOMICS,
                Bind => Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2,
                Invalidate | SendInvalidate => Features::INVALIDATE,
                _ => Features::empty(),
            })
        });
        *self.rng.choice(offered.collect::<Vec<_>>()).expect("every transport can send")
    }

    /// A send; if it is `oversized`, one that the queue must refuse.
    pub fn send(&mut self, service: Service, sizes: &Sizes, oversized: bool) -> Work {
        let verb = if oversized { Verb::Send } else { self.verb(service) };
        let carries = !matches!(
            verb,
            Verb::Read | Verb::CompareSwap | Verb::FetchAdd | Verb::Bind | Verb::Invalidate
        );
        let inline = carries && sizes.inline_bytes > 0 && self.rng.bool();
        let count = match verb {
            Verb::Bind | Verb::Invalidate => 0,
            Verb::CompareSwap | Verb::FetchAdd => 1,
            _ if oversized => {
                if inline {
                    1
                } else {
                    sizes.send_sges + 1
                }
            }
            _ => self.up_to(sizes.send_sges).max(inline.into()),
        };
        let mut work = Work {
            verb,
            object: self.rng.u32(..ADDRESSES),
            ..self.work(count, self.least_gathered)
        };
        work.flags = self.rng.u32(..) & (Work::FENCED | Work::SIGNALED | Work::SOLICITED);
        if matches!(service, Service::Datagram | Service::Unreliable) {
            work.flags &= !Work::FENCED;
        }
        match verb {
            Verb::CompareSwap | Verb::FetchAdd => work.sges[0].len = 8,
            Verb::Bind => self.bind(&mut work),
            _ if inline => {
                let bytes = if oversized {
                    sizes.inline_bytes + 1
                } else {
                    self.up_to(sizes.inline_bytes).max(1)
                };
                self.inline(&mut work, bytes);
            }
            _ => {}
        }
        work
    }

    fn bind(&mut self, work: &mut Work) {
        work.object = self.rng.u32(..2);
        work.remote = self.rng.u64(..REGION_BYTES as u64);
        work.swap = self.rng.u64(..=REGION_BYTES as u64 - work.remote);
        let rights =
            if work.object == 0 { Access::REMOTE } else { Access::REMOTE | Access::ZERO_BASED };
        work.access = self.rng.u32(..) & rights.bits();
    }

    fn inline(&mut self, work: &mut Work, mut left: u32) {
        work.flags |= Work::INLINE;
        for index in (0..work.count as usize).rev() {
            let len = if index == 0 { left } else { self.rng.u32(..=left) };
            let start = self.region.cast::<u8>().as_ptr().expose_provenance()
                + self.rng.usize(..REGION_BYTES / 2);
            work.sges[index] = Sge { address: start as u64, len, lkey: 0 };
            left -= len;
        }
    }

    /// A message that fits a receive of `room` bytes.
    pub fn message(&mut self, service: Service, room: u32) -> Message {
        let verb = match self.verb(service) {
            verb @ (Verb::SendImmediate | Verb::WriteImmediate | Verb::SendInvalidate) => verb,
            _ => Verb::Send,
        };
        let least = if service == Service::Datagram { GRH_BYTES as u32 } else { 0 };
        let bytes = self
            .up_to(if verb == Verb::WriteImmediate { 1 << 30 } else { room.min(4096) })
            .max(least);
        let rng = &mut self.rng;
        Message {
            verb,
            bytes,
            word: rng.u32(..),
            source_qpn: rng.u32(..1 << 24),
            lid: rng.u16(..),
            service_level: rng.u8(..16),
            path_bits: rng.u8(..128),
            routed: rng.bool(),
        }
    }

    /// A path from `port`. On Ethernet it comes with the MAC and the VLAN that C finds in its GID.
    pub fn route(&mut self, port: u8, ethernet: bool) -> (Route, Option<Link>) {
        let rng = &mut self.rng;
        let mut route = Route {
            gid: rng.u128(..).to_be_bytes(),
            flow_label: rng.u32(..1 << 20),
            lid: rng.u16(..),
            port,
            service_level: rng.u8(..if ethernet { 8 } else { 16 }),
            path_bits: rng.u8(..128),
            rate: *rng.choice(&[0, 2, 3, 7]).unwrap_or(&0),
            routed: ethernet || rng.bool(),
            gid_index: rng.u8(..4),
            hop_limit: rng.u8(..),
            traffic_class: rng.u8(..),
        };
        if !ethernet {
            return (route, None);
        }
        // A link-local GID is a MAC with its local bit flipped, around either a VLAN or ff:fe.
        let (mac @ [a, b, c, d, e, f], vlan) =
            (std::array::from_fn(|_| rng.u8(..)), rng.bool().then(|| rng.u16(..1 << 12)));
        let [high, low] = vlan.unwrap_or(0xfffe).to_be_bytes();
        route.gid = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, high, low, d, e, f];
        (route, Some((mac, vlan)))
    }
}
